"""The base class of the likelihoods derives all that it can from a NumPyro distribution.

A user's likelihood therefore needs only that distribution. A built-in likelihood overrides the
methods for which it has closed forms, which run on NumPy and so spare a fit from loading JAX.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from .._arrays import Array, namespace
from .._constants import NOISE_FLOOR
from .._hyperparameters import Declaration, Range, learnt_ranges, with_values
from .integrals import even_nodes, log_integral, log_integral_derivatives, matching_site
from .quantiles import continuous_quantile

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

# Users' subclasses register here by name, which is how a saved model finds its likelihood again.
USER_DEFINED: dict[str, type["Likelihood"]] = {}

# These attributes of a built-in likelihood hold only for its particular distribution. A user's
# subclass that redefines the distribution gets the general versions of the base class instead.
_DISTRIBUTION_SPECIFIC_ATTRIBUTES = (
    "_is_conjugate",
    "_is_count",
    "_allowed_values_description",
    "_allows",
    "_standardized",
    "_constant_fit",
    "_log_prob",
    "_moments",
    "_cdf",
    "_simulate",
    "_predict",
    "_log_predictive_density",
    "_predictive_derivatives",
    "_quantile",
    "_rough_predictor",
    "_information",
    "_sensitivity",
    "_match_site",
    "_latent_interval",
    "_latent_moments",
)

# ``bounded_exp`` caps its exponent here, so that the square of its result is still finite.
_MAX_EXPONENT = 300.0

# Without a closed form, the f that gives a target its average value is sought among these.
_TRIAL_PREDICTORS = np.linspace(-15, 15, 601)

# Without a distribution function, a quantile is that of this many simulated targets.
_N_QUANTILE_DRAWS = 4000

# To limit the memory that those draws take, about this many observations are simulated at a time.
_N_OBSERVATIONS_PER_BATCH = 500

# The derivative of the target's mean in f is a central difference over this step.
_DIFFERENCE_STEP = 0.01

# The rough information from which EP starts is kept above this, as EP divides by it.
_MIN_INFORMATION = 1e-6

# It is kept below this, as a target's variance can round to zero.
_MAX_INFORMATION = 1e6


def bounded_exp(log_value: Array) -> Array:
    """Compute exp, saturating before the square of the result could overflow."""
    xp = namespace(log_value)
    return xp.exp(xp.minimum(log_value, _MAX_EXPONENT))


class Likelihood(Declaration):
    """This is the base class of the distributions of a target, given f = wᵀx + μ.

    To add a likelihood, define :meth:`distribution`. That is all that EP, NUTS and predictions
    need. Declare any parameter as an attribute with :func:`sbmtl.priors.learnt`, and each task will
    learn a separate value. Set ``has_noise = True`` if the linear predictor f is the location of
    the distribution and ``noise_std`` is its scale.

    Examples
    --------
    >>> import jax.numpy as jnp, numpyro.distributions as dist, sbmtl
    >>> class Gamma(sbmtl.likelihoods.Likelihood):
    ...     shape: float | None = sbmtl.priors.learnt(2.0)
    ...
    ...     def distribution(self, f, noise_std):
    ...         return dist.Gamma(self.shape, self.shape / jnp.exp(f))
    >>> sbmtl.Model(sbmtl.priors.Laplace(), likelihood=Gamma(shape=3))
    Model(Laplace(), likelihood=Gamma(shape=3.0))
    """

    has_noise: ClassVar[bool] = False
    """Whether σ² is a parameter. If so, the target is centred and scaled. If not, σ² is 1."""

    # How a column of Y is read: as "numbers", "labels", "ordinal" or "classes".
    _read_as: ClassVar[str] = "numbers"
    # Whether the working target is exactly N(f, σ²).
    _is_conjugate: ClassVar[bool] = False
    # Whether the tasks that have this likelihood are the classes of one multinomial target.
    _is_multinomial: ClassVar[bool] = False
    # Whether outliers are expected, so that they should not set the target's centre and scale.
    _has_outliers: ClassVar[bool] = False
    # Whether the target is a count.
    _is_count: ClassVar[bool] = False
    # How an error describes the values that the target can take.
    _allowed_values_description: ClassVar[str] = "values that its distribution can give"

    def __init_subclass__(cls) -> None:
        """Check and register a user's subclass."""
        super().__init_subclass__()
        is_built_in = cls.__module__.startswith("sbmtl.")
        if is_built_in:
            return
        _refuse_declared_hyperpriors(cls)
        if "distribution" in vars(cls):
            _drop_inherited_closed_forms(cls)
        USER_DEFINED[cls.__name__] = cls

    def distribution(self, f: Array, noise_std: Array) -> "Distribution":
        """Give the distribution of a target.

        Parameters
        ----------
        f, noise_std
            The linear predictor and the standard deviation of the noise. These arrays broadcast
            together, as do the learnt attributes. Use ``jax.numpy`` on them.

        Returns
        -------
        numpyro.distributions.Distribution
            A distribution whose batch shape is the shape to which those arrays broadcast.
        """
        raise NotImplementedError(f"{type(self).__name__} must define distribution().")

    @classmethod
    def _defines(cls, method: str) -> bool:
        """Tell whether this class overrides the base class's method of that name."""
        return getattr(cls, method) is not getattr(Likelihood, method)

    def _from_distribution(self, function: Callable[[Any], Any], f: Array, noise: Array) -> Any:
        """Apply a function to the NumPyro distribution, in float64.

        The result holds NumPy arrays if f and the noise are NumPy's, and otherwise JAX arrays.
        """
        import jax

        def evaluate(f: Array) -> Any:
            return function(self.distribution(f, noise**0.5))

        with jax.enable_x64(True):
            # NumPyro would refuse some parameters that an extreme f gives, but it cannot check
            # traced values. Mapping over a new axis of length 1 makes f a traced value.
            mapped_result = jax.vmap(evaluate)(jax.numpy.asarray(f, float)[None])
            result = jax.tree.map(lambda array: array[0], mapped_result)
        return jax.tree.map(np.asarray, result) if namespace(f, noise) is np else result

    # --- The learnt parameters, which a fit holds on their free scales (see ``Range``) ---

    def _ranges(self) -> dict[str, Range]:
        """Return the range of each parameter that is learnt, by name."""
        return learnt_ranges(self)

    def _learnt_fields(self) -> list[str]:
        """Return the names of the attributes that ``_with_free_parameters`` fills in."""
        return list(self._ranges())

    def _with_free_parameters(self, free: Array) -> Self:
        """Return a copy with these values of the learnt parameters.

        ``free`` is (parameters, tasks), or (parameters,) for a single task. The values are not
        checked, so JAX can be tracing them.
        """
        values = {
            name: value_range.from_free(free[index])
            for index, (name, value_range) in enumerate(self._ranges().items())
        }
        return with_values(self, values)

    def _as_fitted(self, free: np.ndarray) -> Self:
        """Return the likelihood as a user would declare it with a single task's values."""
        fitted = self._with_free_parameters(free)
        values = {
            name: np.asarray(getattr(fitted, name)).tolist() for name in self._learnt_fields()
        }
        return dataclasses.replace(self, **values)

    # --- Reading the targets ---
    #
    # A fit sees *working targets*. These are the targets after any transformation, such as a
    # logarithm, and they are then standardised if the likelihood has noise.

    def _allows(self, y: np.ndarray) -> np.ndarray:
        """Tell whether each target is a value that the likelihood can give."""
        initial_values = [
            value_range.to_free(value_range.start) for value_range in self._ranges().values()
        ]
        likelihood = self._with_free_parameters(np.array(initial_values))
        return likelihood._from_distribution(
            lambda distribution: distribution.support(y), f=np.zeros_like(y), noise=np.ones(())
        )

    def _with_levels(self, levels: tuple[Any, ...]) -> "Likelihood":
        """Return the likelihood for a target that turns out to have these levels or classes."""
        return self

    def _of_target(self, target: int) -> "Likelihood":
        """Return the likelihood of the tasks of the target at this position."""
        return self

    def _to_working(self, y: Array) -> Array:
        """Transform targets to working targets, without standardising them."""
        return y

    def _standardized(self, centre: float, scale: float) -> "Likelihood":
        """Return the likelihood of (working target − centre)/scale."""
        return self

    def _constant_fit(self, average: Array, variance: Array, count: Array) -> tuple[Array, Array]:
        """Estimate f and σ² for a model that has no features.

        The arguments are the average, the variance and the number of each task's working targets.
        """
        if self.has_noise:
            min_noise = NOISE_FLOOR * np.where(average == 0, 1, average**2)
            return average, np.maximum(variance, min_noise)
        trials = _TRIAL_PREDICTORS[:, None] + np.zeros_like(average)  # (trials, tasks)
        target_means, _ = self._moments(trials, np.ones(()))
        errors = np.nan_to_num(np.abs(target_means - average), nan=np.inf)
        return _TRIAL_PREDICTORS[errors.argmin(0)], np.ones_like(average)

    # --- The target, given f ---

    def _log_prob(self, y: Array, f: Array, noise: Array) -> Array:
        """Compute ln p(y | f), which is −∞ for a target that the distribution cannot give."""
        import jax.numpy as jnp

        def log_prob(distribution: Any) -> Array:
            is_allowed = distribution.support(y)
            allowed_y = jnp.where(is_allowed, y, distribution.support.feasible_like(y))
            return jnp.where(is_allowed, distribution.log_prob(allowed_y), -np.inf)

        return self._from_distribution(log_prob, f, noise)

    def _moments(self, f: Array, noise: Array) -> tuple[Array, Array]:
        """Compute the mean and the variance of the target, given f.

        If the noise has tails too heavy for a mean, return its location f and an infinite variance.
        """

        def moments(distribution: Any) -> tuple[Array, Array]:
            # A moment that does not depend on f must still have its shape.
            zeros = np.zeros(np.shape(f))
            return distribution.mean + zeros, distribution.variance + zeros

        mean, variance = self._from_distribution(moments, f, noise)
        if not self.has_noise:
            return mean, variance
        xp = namespace(mean)
        has_no_mean = xp.isnan(mean)
        return xp.where(has_no_mean, f, mean), xp.where(has_no_mean, np.inf, variance)

    def _cdf(self, y: Array, f: Array, noise: Array) -> Array:
        """Compute the probability that the target is at most y, given f. This is optional."""
        raise NotImplementedError

    def _simulate(self, rng: np.random.Generator, f: Array, residual: Array, noise: Array) -> Array:
        """Draw a target for each f.

        ``residual`` is a draw of normal noise, which can be correlated between tasks. Only a
        ``LatentGaussian`` uses it.
        """
        import jax

        key = jax.random.key(rng.integers(2**31))
        f = f + np.zeros(np.shape(noise))  # so that each task has separate draws
        draws = self._from_distribution(lambda distribution: distribution.sample(key), f, noise)
        return draws.astype(float)

    # --- The target, with f ~ N(mean, variance) integrated out ---

    def _predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        """Compute the predictive mean and variance of the target."""
        nodes, weights = even_nodes(mean, variance)
        node_means, node_variances = self._moments(nodes, noise)
        target_mean = np.tensordot(weights, node_means, 1)
        target_variance = np.tensordot(weights, node_variances + (node_means - target_mean) ** 2, 1)
        return target_mean, target_variance

    def _log_predictive_density(
        self,
        y: Array,
        mean: Array,
        variance: Array,
        noise: Array,
        posterior_mean: Array | None = None,
    ) -> Array:
        """Compute the log predictive density, ln ∫ p(y | f) N(f | mean, variance) df.

        ``posterior_mean`` is the mean of f given y. If it is known, it spares a search for the peak
        of the integrand.
        """
        if posterior_mean is None and not np.any(variance):
            return self._log_prob(y, mean, noise)
        mean, variance, _ = namespace(mean, y).broadcast_arrays(mean, variance, y)
        return log_integral(
            lambda f: self._log_prob(y, f, noise), mean, variance, peak=posterior_mean
        )

    def _predictive_derivatives(
        self, y: Array, mean: Array, variance: Array, noise: Array
    ) -> tuple[Array, Array]:
        """Compute the score and the information of that log density, in the mean of f."""
        mean, variance, _ = np.broadcast_arrays(mean, variance, y)
        return log_integral_derivatives(lambda f: self._log_prob(y, f, noise), mean, variance)

    def _expected_log_likelihood(
        self, y: Array, mean: Array, variance: Array, noise: Array
    ) -> Array:
        """Compute ∫ ln p(y | f) N(f | mean, variance) df, which is a term of VI's ELBO."""
        nodes, weights = even_nodes(mean, variance)
        pairs = zip(nodes, weights, strict=True)
        return np.asarray(sum(weight * self._log_prob(y, f, noise) for f, weight in pairs))

    def _quantile(self, proportion: float, mean: Array, variance: Array, noise: Array) -> Array:
        """Compute a quantile of a new target, (rows, tasks).

        Here f has an equal mixture of normals, such as one for each posterior draw. So ``mean`` and
        ``variance`` broadcast to (components, rows, tasks).
        """
        mean, variance, _ = np.broadcast_arrays(mean, variance, noise)
        if not self._defines("_cdf"):
            return self._simulated_quantile(proportion, mean, variance, noise)
        nodes, weights = even_nodes(mean, variance)

        def mixture_cdf(value: Array) -> Array:
            return np.tensordot(weights, self._cdf(value, nodes, noise), 1).mean(0)

        target_means, _ = self._moments(mean, noise)
        centre = np.median(target_means, axis=0)
        width = np.sqrt(np.median(noise + variance, axis=0))
        return continuous_quantile(mixture_cdf, proportion, centre, width)

    def _simulated_quantile(
        self, proportion: float, mean: Array, variance: Array, noise: Array
    ) -> Array:
        """Estimate that quantile from simulated targets. A fixed seed makes it repeatable."""
        rng = np.random.default_rng(0)
        noise = np.broadcast_to(noise, mean.shape)
        component_of_draw = np.arange(_N_QUANTILE_DRAWS) % len(mean)
        n_rows_per_batch = max(1, _N_OBSERVATIONS_PER_BATCH // mean.shape[-1])

        quantiles = np.empty(mean.shape[1:])
        for start in range(0, len(quantiles), n_rows_per_batch):
            rows = slice(start, start + n_rows_per_batch)
            batch = (component_of_draw, rows)
            f = rng.normal(mean[batch], np.sqrt(variance[batch]))
            draws = self._simulate(rng, f, residual=np.zeros_like(f), noise=noise[batch])
            quantiles[rows] = np.quantile(draws, proportion, axis=0, method="inverted_cdf")
        return quantiles

    # --- What EP needs ---

    def _rough_predictor(self, y: Array) -> Array:
        """Estimate f from a single target, or return NaN for no estimate.

        EP starts from this estimate if the information varies with f, as that of a count does.
        """
        return np.nan * y

    def _information(self, mean: Array, noise: Array) -> Array:
        """Estimate the Fisher information of one target about f, for EP to start from.

        Without noise it is (∂⟨y⟩/∂f)²/Var(y), as in a generalised linear model.
        """
        if self.has_noise:
            return 1 / noise
        target_mean_below, _ = self._moments(mean - _DIFFERENCE_STEP, noise)
        target_mean_above, target_variance = self._moments(mean + _DIFFERENCE_STEP, noise)
        derivative = (target_mean_above - target_mean_below) / (2 * _DIFFERENCE_STEP)
        information = np.nan_to_num(derivative**2 / target_variance, nan=1.0)
        return information.clip(_MIN_INFORMATION, _MAX_INFORMATION)

    def _sensitivity(self, mean: Array, variance: Array) -> Array:
        """Return the weight that EP's stopping rule gives to a squared change in f."""
        return namespace(mean).ones_like(mean)

    def _match_site(
        self, y: Array, mean: Array, cavity_variance: Array, noise: Array
    ) -> tuple[Array, Array]:
        """Find the site of an observation whose tilted mean is ``mean``.

        Return the score ∂ ln Z/∂m, where m is the cavity's mean, and the site's precision.
        """
        return matching_site(lambda f: self._log_prob(y, f, noise), mean, cavity_variance)

    # --- What only a ``LatentGaussian`` has, for the Gibbs sampler and VI's exact updates ---

    def _latent_interval(self, y: Array) -> tuple[Array, Array]:
        """Return the ends of the interval in which the latent z = f + noise lies, given y."""
        raise NotImplementedError

    def _latent_moments(self, y: Array, mean: Array, noise: Array) -> tuple[Array, Array, Array]:
        """Compute the mean, the variance and the entropy of VI's factor for the latent z."""
        raise NotImplementedError


def _refuse_declared_hyperpriors(subclass: type[Likelihood]) -> None:
    """Raise an error if a parameter is declared with ``learnt(prior=...)``."""
    for field in dataclasses.fields(subclass):
        value_range = field.metadata.get("range")
        if value_range is not None and value_range.prior is not None:
            raise TypeError(
                f"{subclass.__name__}: a likelihood's parameter has a normal hyperprior. Give "
                "learnt() its spread, in place of prior."
            )


def _drop_inherited_closed_forms(subclass: type[Likelihood]) -> None:
    """Make a subclass that redefines its distribution derive everything from that distribution."""
    if subclass._defines("_to_working") or subclass._read_as in ("ordinal", "classes"):
        raise TypeError(
            f"{subclass.__name__} cannot redefine distribution(), as its base class "
            "also transforms its target. Subclass Likelihood instead."
        )
    for name in _DISTRIBUTION_SPECIFIC_ATTRIBUTES:
        if name not in vars(subclass):
            setattr(subclass, name, getattr(Likelihood, name))


class Undefined(Likelihood):
    """This stands for a user's likelihood in a loaded model, if its class is not defined."""

    description: str

    def __repr__(self) -> str:
        return self.description

    def distribution(self, f: Array, noise_std: Array) -> "Distribution":
        raise ValueError(
            f"The file holds only a description of the likelihood {self.description}. To predict, "
            "define its class again, and then load the file."
        )
