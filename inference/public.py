"""The result that users see. Its methods document, and the functions of its ``Fit`` compute."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..models._arrays import correlation_of
from ..models._layout import Label
from ..models._model import Model
from ..models.likelihoods import Likelihood
from .checks import check_choice, check_count
from .data.tables import Table, Value
from .for_numpyro import numpyro_guide, standardized_features, standardized_rows
from .posterior import prediction, summaries
from .posterior.fit import Fit
from .status import Status, give_warnings
from .storage import file, sharing
from .writing import File

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """What :func:`fit_ep`, :func:`fit_gibbs`, :func:`fit_vi` and :func:`fit_nuts` return.

    Arrays are NumPy arrays in the user's units, with P tasks, D features and Q groups.

    Examples
    --------
    >>> import sbmtl
    >>> data = sbmtl.datasets.simulate(100, 20, 3, 2, r_squared=0.8)
    >>> posterior = sbmtl.fit_ep(sbmtl.Model(sbmtl.priors.VarianceGamma()), data.X, data.Y)
    >>> bool((posterior.support() == data.active).all())
    True
    >>> mean, std = posterior.predict(data.X_test, return_std=True)
    >>> mean.shape
    (1000, 3)
    """

    _fit: Fit

    @property
    def method(self) -> str:
        """``"ep"``, ``"gibbs"``, ``"vi"``, ``"nuts"`` or ``"transfer"``."""
        return self._fit.method

    @property
    def model(self) -> Model:
        """The model that was really fitted, with the learnt hyperparameters filled in."""
        return self._fit.model

    @property
    def status(self) -> Status:
        """Why the fit stopped, and what ran.

        Its ``reason`` is ``"converged"``, ``"averaged"`` (EP's iterates oscillate, but their mean
        has converged), ``"out of iterations"``, ``"stalled"``, ``"diverged"`` or
        ``"chains disagree"``. Its ``runs`` list each run, preliminary fits included, with a
        ``name``, ``n_iter`` and ``reason``; a run is ``"abandoned"`` if an earlier one is clearly
        better. A file of an earlier release has no runs, and a failure there is ``"not recorded"``.
        """
        return self._fit.status

    @property
    def converged(self) -> bool:
        """Whether the method met its stopping rule; for a sampler, whether its chains agree."""
        return self._fit.status.converged

    @property
    def n_iter(self) -> int:
        """The sweeps or iterations of all the method's runs together, or the draws per chain."""
        return self._fit.status.n_iter

    @property
    def notices(self) -> tuple[str, ...]:
        """What the fit had to say about the data and about itself, warnings included."""
        return self._fit.notices

    @property
    def selection_source(self) -> str:
        """Where :attr:`pip` and :meth:`signals` come from.

        It is ``"draws"`` for the Gibbs sampler under ``SpikeAndSlab``. Otherwise it is
        ``"single effects"``, a second model that is fitted after the first, and which can also
        raise the :attr:`lfsr` of a correlated feature. A model that has only its method's own
        estimates, as one from an old file may, says ``"method"``.
        """
        return self._fit.selection.source.value

    def __repr__(self) -> str:
        n_tasks, n_features = self.coef.shape
        heading = (
            f"Posterior(method={self.method!r}, tasks={n_tasks}, features={n_features}, "
            f"converged={self.converged}, n_iter={self.n_iter})"
        )
        return "\n  Notice: ".join([heading, *self.notices])

    @property
    def feature_names(self) -> list[str]:
        """The D features. A category's level is written ``column=level``, and a product ``a:b``."""
        return list(self._fit.preprocessing.encoding.features[self._user_features])

    @property
    def _user_features(self) -> slice:
        """The positions of the features and named products, which precede the other terms."""
        return slice(self._fit.preprocessing.encoding.n_reported_features)

    @property
    def task_names(self) -> list[str]:
        """The P tasks, with a target's classes written ``target=class``."""
        return list(self._fit.preprocessing.encoding.tasks)

    @property
    def group_names(self) -> list[Label]:
        """The Q groups, the terms' among them. Covariates belong to none."""
        return list(self._fit.preprocessing.group_names)

    @property
    def classes(self) -> dict[str, tuple[Value, ...]]:
        """The :attr:`levels` of the probit targets alone: (negative, positive)."""
        return {
            name: self.levels[name]
            for name, likelihood in self.likelihoods.items()
            if likelihood._read_as == "labels"
        }

    @property
    def levels(self) -> dict[str, tuple[Value, ...]]:
        """The values of each target that has labels, ordinal levels or classes."""
        encoding = self._fit.preprocessing.encoding
        all_levels = (tuple(encoding.levels_of(target)) for target in range(len(encoding.targets)))
        pairs = zip(encoding.targets, all_levels, strict=True)
        return {name: levels for name, levels in pairs if levels}

    @property
    def likelihoods(self) -> dict[str, Likelihood]:
        """Each target's likelihood, with its learnt parameters. A sampler gives a typical draw."""
        encoding = self._fit.preprocessing.encoding
        return dict(zip(encoding.targets, encoding.target_likelihoods, strict=True))

    @functools.cached_property
    def coef(self) -> np.ndarray:
        """The posterior mean of W, P×D. For a curved feature, it is the linear trend."""
        return self._fit.coef[:, self._user_features]

    @functools.cached_property
    def intercept(self) -> np.ndarray:
        """The posterior mean of the prediction at x = 0, (P,)."""
        return self._fit.preprocessing.user_weights(self._fit.weights.mean)[1]

    @functools.cached_property
    def coef_std(self) -> np.ndarray:
        """The posterior standard deviation of W, P×D.

        After EP, it is widened for a feature whose effect may belong to a correlated feature.
        """
        return summaries.coef_std(self._fit)[:, self._user_features]

    @functools.cached_property
    def lfsr(self) -> np.ndarray:
        """The local false sign rate, P×D: the probability that a weight lacks its likelier sign."""
        return summaries.lfsr(self._fit)[:, self._user_features]

    @property
    def pip(self) -> np.ndarray:
        """The probability that each feature's group has an effect, beyond a tiny one, (D,)."""
        return summaries.user_pip(self._fit)

    @property
    def design_effect(self) -> np.ndarray:
        """The factor by which unequal or dependent rows overstate each feature's evidence, (D,).

        The intervals, ``lfsr``, ``pip`` and credible sets already allow for it.
        """
        return summaries.design_effects(self._fit)[self._user_features]

    def _in_user_units(self, matrix: np.ndarray) -> np.ndarray:
        """Convert a covariance between the fitted tasks to one between all, in their units."""
        preprocessing = self._fit.preprocessing
        scales = preprocessing.y_scale
        return preprocessing.task_matrix(matrix) * np.outer(scales, scales)

    @property
    def task_covariance(self) -> np.ndarray:
        """Σ, P×P. Its overall size trades off against γ, so read :attr:`task_correlation`."""
        return self._in_user_units(self._fit.estimates.task_covariance)

    @property
    def task_correlation(self) -> np.ndarray:
        """How the weights of two tasks correlate across features, P×P."""
        covariance = self._fit.preprocessing.task_matrix(self._fit.estimates.task_covariance)
        return np.asarray(correlation_of(covariance))

    def network(self, of: str = "effects") -> "pd.DataFrame":
        """Give the partial correlations: how two tasks are linked once all others are allowed for.

        Parameters
        ----------
        of
            ``"effects"`` reads Σ, and ``"noise"`` reads Ψ.

        Returns
        -------
        pandas.DataFrame
            P×P, with 1 on the diagonal. After VI or EP with ``task_covariance=GraphicalLasso()``,
            tasks whose effects are not directly linked have exactly 0.
        """
        import pandas as pd

        check_choice("of", of, ("effects", "noise"))
        covariance = self.task_correlation if of == "effects" else self.noise_covariance
        precision = np.linalg.inv(correlation_of(covariance))
        partial = 2 * np.eye(len(precision)) - correlation_of(precision)
        # Rounding makes an absent link exactly zero, and adding zero removes its sign.
        return pd.DataFrame(partial.round(10) + 0.0, self.task_names, self.task_names)

    @property
    def annotation_effects(self) -> "pd.Series":
        """The slope of the log prior weight in each of the model's ``annotations``."""
        import pandas as pd

        effects = self._fit.estimates.annotation_effects
        if effects is None:
            raise AttributeError("There are no annotation effects: declare Model(annotations=...).")
        return pd.Series(effects, name="effect")

    @property
    def noise_covariance(self) -> np.ndarray:
        """Ψ, P×P; diagonal unless the noise is correlated.

        For counts it is I plus the covariance that the noise gives their log rates.
        """
        return self._in_user_units(self._fit.estimates.noise)

    @property
    def noise_variance(self) -> np.ndarray:
        """σ² of each task, (P,); 1 for labels."""
        return np.diag(self.noise_covariance).copy()

    @property
    def relevance(self) -> np.ndarray:
        """The mean of ⟨W²⟩ in each group, on the standardised scale, (Q,)."""
        return summaries.relevance(self._fit)

    def support(self, level: float = 0.05, *, fdr: float | None = None) -> np.ndarray:
        """Select the features whose group has a small local false sign rate.

        The rates are first multiplied by the number of tasks, and for VI and NUTS, whose rates do
        not count the probability that a whole group is zero, by the group's size. A feature that
        cannot be told from its neighbours is not selected; its set is in :meth:`signals`. To
        control the false discovery rate, give ``fdr`` instead.

        Parameters
        ----------
        level
            A feature is selected if its rate is below this level, which lies between 0 and 1.
        fdr
            Select by :attr:`pip` instead, taking as many features as keep the expected proportion
            of false discoveries at or below this. Covariates are selected, and not counted.

        Returns
        -------
        numpy.ndarray
            A mask of the D features.
        """
        if fdr is not None:
            return summaries.discoveries(self._fit, fdr)
        return summaries.support(self._fit, level)

    def signals(self, coverage: float = 0.95) -> "pd.DataFrame":
        """List the credible sets: correlated features, of which at least one has an effect.

        Under :func:`fit_gibbs` with the prior ``SpikeAndSlab`` they come from the draws. Otherwise
        they rest on a sum of single effects over a background, which is fitted after the model.

        Parameters
        ----------
        coverage
            The least probability that a set holds an effect.

        Returns
        -------
        pandas.DataFrame
            A row per set: its ``features``, likeliest first; its ``probability``; its ``purity``,
            the least correlation between two members; and the ``tasks`` in which the direction of
            its effect is clear. From a PLINK file, also the likeliest one's ``chromosome`` and
            ``position``, and every member's ``places`` and ``pips``.
        """
        from .posterior.summaries import signal_table  # loads pandas

        return signal_table(self._fit, coverage)

    def explained_variance(self) -> "pd.DataFrame":
        """Say what proportion of each task's variance, in the training rows, is due to what.

        Returns
        -------
        pandas.DataFrame
            A row per task, which sums to one. ``covariates`` come first, and take what they share
            with the features. ``selected`` is due to the features in :meth:`signals`, and
            ``background`` to all the others; for genotypes their sum is the heritability. The rest
            is ``noise``. A model with ``random_effects`` or ``dependence`` has a column
            ``random_effects`` for both, and interactions count as selected. For a label, a count or
            the like, all are on the scale of its link.
        """
        return summaries.explained_table(self._fit)

    def heritability(self, level: float = 0.95) -> "pd.DataFrame":
        """Give the features' share of the variance that the covariates leave in each task.

        Parameters
        ----------
        level
            The probability that each interval covers.

        Returns
        -------
        pandas.DataFrame
            A row per task, with the ``estimate`` and its interval from ``lower`` to ``upper``. For
            a label, a count or the like, it is on the scale of the link.
        """
        from .posterior.genetics import heritability_table  # loads pandas

        return heritability_table(self._fit, level)

    def genetic_correlation(self, by: str = "task", level: float = 0.95) -> "pd.DataFrame":
        """Give the correlation between tasks of all that the features explain, over the rows.

        Parameters
        ----------
        by
            ``"task"`` gives a matrix of tasks by tasks. ``"pair"`` gives a row for each pair, with
            the ``estimate`` and its interval from ``lower`` to ``upper``.
        level
            The probability that each interval covers.

        Returns
        -------
        pandas.DataFrame
        """
        from .posterior.genetics import genetic_correlation_table  # loads pandas

        return genetic_correlation_table(self._fit, by, level)

    def genetic_score(self, X: Table) -> np.ndarray:
        """Sum the genotypes times their weights, with no covariate and no intercept.

        Parameters
        ----------
        X
            The genotypes, as :func:`read_features` gives them. A missing one has its training mean.

        Returns
        -------
        numpy.ndarray
            N×P.
        """
        from .posterior.genetics import genetic_scores  # loads pandas

        return genetic_scores(self._fit, X)

    def contrast(
        self, feature: str, level: Value, reference: Value, *, probability: float = 0.95
    ) -> "pd.DataFrame":
        """Compare one level of a category with another, or two values of a number.

        Parameters
        ----------
        feature
            The name of a column of X.
        level, reference
            The values to compare.
        probability
            The probability that each interval covers.

        Returns
        -------
        pandas.DataFrame
            A row per task, with the ``estimate`` and its interval from ``lower`` to ``upper``. It
            is a difference in the linear predictor, at the means of any named product's factors.
        """
        from .posterior.contrasts import contrast_table  # loads pandas

        return contrast_table(self._fit, feature, level, reference, probability)

    def summary(
        self,
        by: str = "feature",
        level: float = 0.05,
        *,
        reference: Mapping[str, Value] | None = None,
    ) -> "pd.DataFrame":
        """Tabulate the weights.

        Parameters
        ----------
        by
            ``"feature"`` gives a row per feature, most relevant first, with its clearest task.
            ``"weight"`` gives a row per feature and task.
        level
            The level for :meth:`support`. The intervals have the probability 1 − ``level``.
        reference
            Some categories, each with a reference level. Their weights are then contrasts with that
            level, and not departures from an average. By default they are those of ``fit_dataset``.

        Returns
        -------
        pandas.DataFrame
            ``coef``, ``std``, ``lfsr`` and ``selected``, and the interval from ``lower`` to
            ``upper``: quantiles from the Gibbs sampler, and otherwise that of a normal. By feature,
            ``n_tasks`` counts the tasks with an lfsr below ``level``. ``signal`` is the row of
            :meth:`signals` that holds the feature, if any does, and ``pip`` is :attr:`pip`. With
            ``smooth``, the weight is the linear trend, and a feature is also selected if it is
            ``curved`` or if it ``interacts``. A variant has its place, and the ``allele`` whose
            copies its weight is for.
        """
        from .posterior.contrasts import with_contrasts  # loads pandas

        table = summaries.summary_table(self._fit, by, level, bool(self.model.smooth))
        references = dict(self._fit.schema.references) if reference is None else reference
        if not references:
            return table
        if by == "weight":
            return with_contrasts(self._fit, table, references, level).reset_index(drop=True)
        return with_contrasts(self._fit, table.reset_index(), references, level).set_index(
            "feature"
        )

    def effect(self, feature: str, level: float = 0.95, *, scale: str = "link") -> "pd.DataFrame":
        """Give the curve of one feature, or the effects of a category's or random effect's levels.

        Parameters
        ----------
        feature
            The name of a column of X.
        level
            The probability that each interval covers.
        scale
            With ``"link"``, the effect is the change in the linear predictor, and is zero on
            average over the training rows. With ``"response"``, it is the expected target, such as
            a probability or a count at the mean exposure.

        Returns
        -------
        pandas.DataFrame
            A row per ``task`` and ``value``, with the ``effect`` and its interval from ``lower`` to
            ``upper``. The values span the training rows. The effect is averaged over the other
            features, also where it interacts with them.
        """
        from .posterior.effects import effect_table  # loads pandas

        return effect_table(self._fit, feature, level, scale)

    @property
    def _is_vector(self) -> bool:
        return self._fit.preprocessing.encoding.vector_target and len(self.coef) == 1

    def predict(self, X: Table, return_std: bool = False, *, given: Table = None) -> Any:
        """Predict the targets of new rows.

        Parameters
        ----------
        X
            N×D features. A frame is matched by name.
        return_std
            Whether to return the standard deviations too.
        given
            Targets that are measured already, shaped like Y, with NaN for the rest. They come back
            as they are. They sharpen the others, most of all under correlated noise.

        Returns
        -------
        mean : numpy.ndarray
            N×P, or (N,) if Y was a vector. For a label or a class, it is the probability. For a
            count, it leaves out the far upper tail of an uncertain expected count.
        std : numpy.ndarray
            Only with ``return_std``. The standard deviation of a new observation, which counts
            the noise and any missing features.
        """
        mean, std = prediction.predict(self._fit, X, given)
        if self._is_vector:
            mean, std = mean[:, 0], std[:, 0]
        return (mean, std) if return_std else mean

    def predict_interval(
        self, X: Table, level: float = 0.95, *, given: Table = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give central intervals for the targets of new rows.

        Parameters
        ----------
        X, given
            As for :meth:`predict`.
        level
            The probability that each covers.

        Returns
        -------
        lower, upper : numpy.ndarray
            Quantiles of the predictive distribution, shaped like the means of :meth:`predict`. For
            a label they are those of its probability.
        """
        lower, upper = prediction.predict_interval(self._fit, X, level, given)
        return (lower[:, 0], upper[:, 0]) if self._is_vector else (lower, upper)

    def predict_levels(self, X: Table, *, given: Table = None) -> dict[str, np.ndarray]:
        """Give the probability of each label, ordinal level or class in new rows.

        Parameters
        ----------
        X, given
            As for :meth:`predict`.

        Returns
        -------
        dict
            For each target in :attr:`levels`, an N×levels array whose rows sum to one.
        """
        names = self._fit.preprocessing.encoding.targets
        by_target = prediction.level_probabilities(self._fit, X, given)
        return {names[target]: probabilities for target, probabilities in by_target.items()}

    def log_predictive(self, X: Table, Y: Table) -> float:
        """Score the fit on rows, which should have been held out.

        Each observation is scored by its marginal density, so the score compares any priors, noise
        models and methods on the same rows.

        Parameters
        ----------
        X, Y
            Features and targets, as in the fit. NaN in ``Y`` is skipped.

        Returns
        -------
        float
            The mean log predictive density of an observation; higher is better.
        """
        return prediction.log_predictive(self._fit, X, Y)

    def transfer(self, X: Table, Y: Table, *, likelihood: Any = None, seed: int = 0) -> "Posterior":
        """Learn new tasks from a few rows, with the help of these ones. No old rows are needed.

        Parameters
        ----------
        X
            The features of this fit, for the new rows.
        Y
            The new targets, with 3 to 1,000 values of each. NaN is missing.
        likelihood
            ``"gaussian"``, ``"lognormal"``, ``"probit"`` or ``"categorical"``, or one of them per
            target. By default words, and two values, are labels or classes, and the rest Gaussian.
        seed
            The seed of the draws in which the result is held.

        Returns
        -------
        Posterior
            The posterior of the new tasks alone.

        Examples
        --------
        >>> import sbmtl
        >>> data = sbmtl.datasets.simulate(115, 50, 6, 4, r_squared=0.8)
        >>> old = sbmtl.SparseMultiTaskRegressor().fit(data.X[:100], data.Y[:100, :5]).posterior_
        >>> old.transfer(data.X[100:], data.Y[100:, 5]).predict(data.X_test).shape
        (1000,)
        """
        from .transfer import transfer  # loads EP, which prediction does not need

        fit = transfer(self._fit, X, Y, likelihood, seed)
        return Posterior(dataclasses.replace(fit, notices=give_warnings(fit.notices)))

    def standardize(self, X: Table, Y: Table = None) -> Any:
        """Put rows on the scale of :attr:`model` and :attr:`guide`.

        Parameters
        ----------
        X, Y
            Features and targets, as in the fit. Leave out ``Y`` for new rows, such as those for
            NumPyro's ``Predictive``.

        Returns
        -------
        X : numpy.ndarray
            N×D, as the fit saw it.
        Y : numpy.ndarray
            Only if ``Y`` was given. N×P, as the fit saw it.
        """
        if Y is None:
            return standardized_features(self._fit, X)
        return standardized_rows(self._fit, X, Y)

    @property
    def elbo(self) -> np.ndarray:
        """VI only: the ELBO after each sweep, for the standardised data.

        It is that of the run which was kept, and the fit is at its highest point. With labels or
        missing targets it can fall. Where hyperparameters have a penalty, it counts how far that
        is from its value in the fit.
        """
        if self._fit.elbo is None:
            raise AttributeError(f"Only fit_vi has an ELBO; this fit used {self.method!r}.")
        return self._fit.elbo

    @property
    def guide(self) -> Callable[..., None]:
        """VI only: q as a NumPyro guide for :attr:`model`, on data from :meth:`standardize`.

        Its parameters start at the fitted values, and NumPyro's SVI can train them further.
        """
        return numpyro_guide(self._fit)

    def pareto_k(self, X: Table, Y: Table, *, draws: int = 4000, seed: int = 0) -> float:
        """VI only: judge the guide by the tail of its importance ratios, without running NUTS.

        Parameters
        ----------
        X, Y
            The rows that were fitted.
        draws, seed
            The number of draws from the guide, and their seed.

        Returns
        -------
        float
            The Pareto k of Yao, Vehtari, Simpson and Gelman (2018). Under 0.7, the guide is near
            the joint posterior of :attr:`model`. Above, some of its variances are too small, though
            its means can still be good; that is usual with hundreds of weights.
        """
        from .posterior.guide import pareto_k  # loads JAX

        check_count("draws", draws, 100)
        return pareto_k(self.model, self.guide, standardized_rows(self._fit, X, Y), draws, seed)

    def to_arviz(
        self,
        X: Table = None,
        Y: Table = None,
        *,
        draws: int | None = None,
        seed: int = 0,
        prior: bool = False,
        by: str = "cell",
    ) -> "xr.DataTree":
        """Give draws for ArviZ, labelled with the user's names.

        Parameters
        ----------
        X, Y
            With ``X``, add ``posterior_predictive``. With ``Y`` too, add ``observed_data`` and
            ``log_likelihood``. After EP, these use the Gaussian that :meth:`predict` uses, which
            keeps the correlations between features more exactly than the draws of ``W`` do.
        draws
            The total number. ArviZ overlays trees only if they have equally many. By default there
            are four chains of 500. A sampler gives the draws that it has, and none twice; if the
            Gibbs sampler chose to make more, they are evenly thinned to 500. All but NUTS give
            fewer to stay under 200 MB.
        seed
            The seed of the draws that are made here.
        prior
            Add ``prior``, ``prior_predictive`` and ``log_prior``, for :attr:`model`. The last is
            the density of μ, and of W with γ integrated out; it is left out under a point mass,
            coupled groups, task-specific effects, a background or sampled annotations.
        by
            What ``arviz.loo`` leaves out. With ``"row"``, the log-likelihood is by row and the
            targets are rows by tasks. With ``"cell"``, both list the observed values, which
            ``loo_pit`` and ``loo_metrics`` need.

        Returns
        -------
        xarray.DataTree
            ``W``, ``mu`` and ``noise_variance`` are in the user's units; ``gamma``, ``log_gamma``,
            ``scale`` and the raw variables are on the standardised scale. ``shrinkage`` is
            1/(1 + c·scale), where c is the information in the rows about one weight. It is 1 for a
            group that is switched off, and 0 for one that is free. The groups lie along
            ``feature_group``, as ArviZ needs the name ``group`` itself.
        """
        from .posterior.arviz import to_datatree  # loads xarray

        return to_datatree(self._fit, self.model, X, Y, draws, seed, prior, by)

    def save(self, path: File, *, row_level: bool = False, means_only: bool = False) -> None:
        """Write one netCDF file, which :func:`sbmtl.load` and ArviZ open.

        By default no training row can be read from the file. It keeps each weight's mean, standard
        deviation and lfsr, ``pip`` and the signals, and predicts the same means. It leaves out:

        - the weights' covariances and joint draws, so that intervals take them as independent;
        - the imputer, so that a missing feature gets its mean, or is refused if that would change
          the predictions much;
        - the name and effect of each level with few rows, such as a patient. Saving warns of that.

        Parameters
        ----------
        path
            A file that is there already is replaced only once the new one is whole.
        row_level
            Keep everything. Such a file can be as sensitive as the rows themselves.
        means_only
            Keep less still: no draws and no signals, and one uncertainty for each task's fits.
        """
        if row_level and means_only:
            raise ValueError("Give row_level, which keeps everything, or means_only, not both.")
        fit = self._fit if row_level else sharing.fit_to_share(self._fit, means_only=means_only)
        file.write(dataclasses.replace(fit, notices=give_warnings(fit.notices)), path)


def fit_of(posterior: Posterior) -> Fit:
    """Give the record behind a posterior, for the rest of the package."""
    return posterior._fit


def load(path: File) -> Posterior:
    """Read a saved model. No code in the file is run.

    Parameters
    ----------
    path
        A file written by :meth:`Posterior.save` or ``sbmtl fit``, of this or any earlier release.

    Returns
    -------
    Posterior

    Examples
    --------
    >>> import sbmtl
    >>> data = sbmtl.datasets.simulate(50, 8, 2, 2)
    >>> sbmtl.SparseMultiTaskRegressor().fit(data.X, data.Y).posterior_.save("model.nc")
    >>> sbmtl.load("model.nc").coef.shape
    (2, 8)
    """
    return Posterior(file.read(path))
