"""The base class, which derives all that it can from a NumPyro distribution."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from .._arrays import Array, namespace
from .._constants import NOISE_FLOOR
from .._hyperparameters import Declaration, Range, learnt_ranges, with_values
from . import integrals

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

USER_DEFINED: dict[str, type["Likelihood"]] = {}
"""Users' subclasses by name, which is how a saved model finds one again."""
_CLOSED_FORMS = (
    *("_is_conjugate", "_is_whole", "_needs", "_allows", "_standardized", "_constant_fit"),
    *("_log_prob", "_moments", "_cdf", "_simulate", "_predict", "_log_density", "_quantile"),
    *("_rough_predictor", "_information", "_sensitivity", "_match_site"),
    *("_latent_interval", "_latent_moments"),
)
"""What a built-in likelihood knows of its own distribution, and so of no other."""
_LOG_LARGEST, _SIMULATED = 300.0, 4000


class Likelihood(Declaration):
    """Base class of the distributions of a target, given its linear predictor f = wᵀx + μ.

    Define :meth:`distribution`, and declare any parameter as an attribute with
    :func:`sbmtl.priors.learnt`; each task then learns its own. That serves EP, NUTS and every
    prediction. Set ``has_noise = True`` if f is a location and ``noise_std`` its scale.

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

    # Below, ``noise`` is always σ², and ``mean`` and ``variance`` are those of f.

    has_noise: ClassVar[bool] = False
    """Whether σ² is a parameter, so that the target is centred and scaled. If not, it is 1."""
    _reads: ClassVar[str] = "numbers"  # or "labels", "ordinal" or "classes"
    _is_conjugate: ClassVar[bool] = False  # whether the working target is N(f, σ²)
    _has_outliers: ClassVar[bool] = False
    _is_whole: ClassVar[bool] = False
    _needs: ClassVar[str] = "values that its distribution can give"

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__.startswith("sbmtl."):
            return
        spans = (field.metadata.get("range") for field in dataclasses.fields(cls))
        if any(span and span.prior is not None for span in spans):
            raise TypeError(
                f"{cls.__name__}: a likelihood's parameter has a normal hyperprior. Give learnt() "
                "its spread, in place of prior."
            )
        if "distribution" in vars(cls):
            if cls._defines("_to_working") or cls._reads == "ordinal":
                raise TypeError(
                    f"{cls.__name__} cannot redefine distribution(), as its base class "
                    "also transforms its target. Subclass Likelihood instead."
                )
            for name in set(_CLOSED_FORMS) - set(vars(cls)):
                setattr(cls, name, getattr(Likelihood, name))
        USER_DEFINED[cls.__name__] = cls

    def distribution(self, f: Array, noise_std: Array) -> "Distribution":
        """Give the distribution of a target.

        Parameters
        ----------
        f, noise_std
            Arrays that broadcast together, as do the learnt attributes. Use ``jax.numpy`` on them.

        Returns
        -------
        numpyro.distributions.Distribution
            Of that batch shape.
        """
        raise NotImplementedError(f"{type(self).__name__} must define distribution().")

    @classmethod
    def _defines(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Likelihood, method)

    def _ask(self, question: Callable[[Any], Any], f: Array, noise: Array) -> Any:
        """Put a question to the distribution, in float64 and in the caller's kind of array.

        Mapping over an axis of length 1 keeps NumPyro from refusing f far out in the tails.
        """
        import jax

        with jax.enable_x64(True):
            ask = jax.vmap(lambda f: question(self.distribution(f, noise**0.5)))
            answer = jax.tree.map(lambda part: part[0], ask(jax.numpy.asarray(f, float)[None]))
        return jax.tree.map(np.asarray, answer) if namespace(f, noise) is np else answer

    # Its parameters, on their free scales.

    def _ranges(self) -> dict[str, Range]:
        return learnt_ranges(self)

    def _at(self, free: Array) -> Self:
        """With a row of values for each parameter, or for one task a number."""
        ranges = enumerate(self._ranges().items())
        return with_values(self, {name: span.from_free(free[k]) for k, (name, span) in ranges})

    def _filled(self, free: np.ndarray) -> Self:
        """As one task's declaration."""
        values = vars(self._at(free))
        return dataclasses.replace(
            self, **{n: np.asarray(values[n]).tolist() for n in self._learnt()}
        )

    def _learnt(self) -> list[str]:
        return list(self._ranges())

    # Reading the targets. A fit sees *working* targets, which are standardised if they have noise.

    def _allows(self, y: np.ndarray) -> np.ndarray:
        start = np.array([span.to_free(span.start) for span in self._ranges().values()])
        return self._at(start)._ask(lambda d: d.support(y), np.zeros_like(y), np.ones(()))

    def _with_levels(self, levels: tuple[Any, ...]) -> "Likelihood":
        return self

    def _to_working(self, y: Array) -> Array:
        return y

    def _standardized(self, centre: float, scale: float) -> "Likelihood":
        """The likelihood of (working target − centre)/scale."""
        return self

    def _constant_fit(self, average: Array, variance: Array, count: Array) -> tuple[Array, Array]:
        """f and σ² without features, from the average, variance and count of working targets."""
        if self.has_noise:
            return average, np.maximum(
                variance, NOISE_FLOOR * np.where(average == 0, 1, average**2)
            )
        trials = np.linspace(-15, 15, 601)[:, None] + 0 * average
        distances = np.abs(self._moments(trials, np.ones(()))[0] - average)
        return trials[np.nan_to_num(distances, nan=np.inf).argmin(0), 0], np.ones_like(average)

    # The target given f. A built-in kind has these in NumPy, which spares it JAX.

    def _log_prob(self, y: Array, f: Array, noise: Array) -> Array:
        import jax.numpy as jnp

        def log_prob(d: Any) -> Array:
            is_allowed = d.support(y)
            logs = d.log_prob(jnp.where(is_allowed, y, d.support.feasible_like(y)))
            return jnp.where(is_allowed, logs, -np.inf)

        return self._ask(log_prob, f, noise)

    def _moments(self, f: Array, noise: Array) -> tuple[Array, Array]:
        """Tails too heavy to have them leave the location, and an infinite variance."""
        mean, variance = self._ask(lambda d: (d.mean + 0 * f, d.variance + 0 * f), f, noise)
        xp = namespace(mean)
        has_none = xp.isnan(mean) & self.has_noise
        return xp.where(has_none, f, mean), xp.where(has_none, np.inf, variance)

    def _cdf(self, y: Array, f: Array, noise: Array) -> Array:
        raise NotImplementedError

    def _simulate(self, rng: np.random.Generator, f: Array, residual: Array, noise: Array) -> Array:
        """A latent Gaussian uses the draw of its noise, ``residual``, which can be correlated."""
        import jax

        key = jax.random.key(rng.integers(2**31))
        return self._ask(lambda d: d.sample(key), f + 0 * noise, noise).astype(float)

    # The target with f integrated out.

    def _predict(self, mean: Array, variance: Array, noise: Array) -> tuple[Array, Array]:
        """Its mean and variance."""
        nodes, weights = integrals.even_nodes(mean, variance)
        means, variances = self._moments(nodes, noise)
        first = np.tensordot(weights, means, 1)
        return first, np.tensordot(weights, variances + (means - first) ** 2, 1)

    def _log_density(
        self, y: Array, mean: Array, variance: Array, noise: Array, near: Array | None = None
    ) -> Array:
        """``near`` is the mean of f given y, if that is known."""
        if near is None and not np.any(variance):
            return self._log_prob(y, mean, noise)
        mean, variance, _ = namespace(mean, y).broadcast_arrays(mean, variance, y)
        return integrals.log_integral(lambda f: self._log_prob(y, f, noise), mean, variance, near)

    def _quantile(self, proportion: float, mean: Array, variance: Array, noise: Array) -> Array:
        """Of a new target, over an equal mixture along the first axis. Without a ``_cdf``, it is
        that of simulated ones.
        """
        mean, variance = np.broadcast_arrays(mean, variance, noise)[:2]
        if not self._defines("_cdf"):
            return self._simulated_quantile(proportion, mean, variance, noise)
        nodes, weights = integrals.even_nodes(mean, variance)

        def cdf(value: Array) -> Array:
            return np.tensordot(weights, self._cdf(value, nodes, noise), 1).mean(0)

        centre = np.median(self._moments(mean, noise)[0], axis=0)
        width = np.sqrt(np.median(noise + variance, axis=0))
        for _ in range(60):
            is_outside = (cdf(centre - width) >= proportion) | (cdf(centre + width) < proportion)
            if not is_outside.any():
                break
            width = np.where(is_outside, 4 * width, width)
        return integrals.bisect(cdf, proportion, centre - width, centre + width)

    def _simulated_quantile(
        self, proportion: float, mean: Array, variance: Array, noise: Array
    ) -> Array:
        rng, noise = np.random.default_rng(0), np.broadcast_to(noise, mean.shape)
        components, found = np.arange(_SIMULATED) % len(mean), np.empty(mean.shape[1:])
        for start in range(0, len(found), step := max(1, 500 // mean.shape[-1])):
            cells = components, slice(start, start + step)
            f = rng.normal(mean[cells], np.sqrt(variance[cells]))
            draws = self._simulate(rng, f, 0 * f, noise[cells])
            found[cells[1]] = np.quantile(draws, proportion, axis=0, method="inverted_cdf")
        return found

    # For the methods of inference.

    def _rough_predictor(self, y: Array) -> Array:
        """f for one target alone, for EP to start from if the likelihood's curvature varies; or
        NaN.
        """
        return np.nan * y

    def _information(self, mean: Array, noise: Array) -> Array:
        """Roughly what one target says about f, for EP to start from."""
        if self.has_noise:
            return 1 / noise
        (below, _), (above, variance) = (
            self._moments(mean + step, noise) for step in (-0.01, 0.01)
        )
        return np.nan_to_num(((above - below) / 0.02) ** 2 / variance, nan=1.0).clip(1e-6, 1e6)

    def _sensitivity(self, mean: Array, variance: Array) -> Array:
        """How much a change in f counts towards EP's stopping rule."""
        return namespace(mean).ones_like(mean)

    def _match_site(
        self, y: Array, mean: Array, cavity_variance: Array, noise: Array
    ) -> tuple[Array, Array]:
        """EP's slope of ln Z, and site precision, for a cell whose tilted mean is ``mean``."""
        return integrals.matching_site(lambda f: self._log_prob(y, f, noise), mean, cavity_variance)

    def _latent_interval(self, y: Array) -> tuple[Array, Array]:
        """Where the latent f + noise lies, given the target. VI and the Gibbs sampler need it."""
        raise NotImplementedError

    def _latent_moments(self, y: Array, mean: Array, noise: Array) -> tuple[Array, Array, Array]:
        """The mean, variance and entropy of VI's factor for that latent."""
        raise NotImplementedError


class Undefined(Likelihood):
    """What a saved file keeps of a user's own likelihood, if its class is not defined."""

    description: str

    def __repr__(self) -> str:
        return self.description

    def distribution(self, f: Array, noise_std: Array) -> "Distribution":
        raise ValueError(
            f"The file holds only a description of the likelihood {self.description}. To predict, "
            "define its class again, and then load the file."
        )


def bounded_exp(logs: Array) -> Array:
    """Small enough to square."""
    xp = namespace(logs)
    return xp.exp(xp.minimum(logs, _LOG_LARGEST))
