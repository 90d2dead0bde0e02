"""Prior variants: the mixing density of each group's precision γ, and the prior of Ω.

A hyperparameter given as a number is fixed. One that is left out is learnt by VI and EP, and
gets a weak prior under NUTS.
"""

from typing import Any, ClassVar

from ._hyperparameters import Declaration, Range, learnt

# The best shape can be infinite (a Gaussian prior), so searches stop here.
_SMALLEST_SHAPE, _LARGEST_SHAPE = 1e-6, 20.0


class Prior(Declaration):
    """Base class of the variants γ ~ GIG(ω, χ, φ).

    Declare each hyperparameter as an annotated attribute and say how they give ω, χ and φ::

        class Cauchy(priors.Prior):
            phi: float | None = priors.learnt(1.0)

            def gig(self, n_tasks, group_size):
                return 0.5, 0, self.phi
    """

    _is_proper: ClassVar[bool] = True

    def gig(self, n_tasks: int, group_size: Any) -> tuple[Any, Any, Any]:
        """Return (ω, χ, φ) for groups of ``group_size`` features.

        ``group_size`` can be an array and learnt values are traced by JAX, so use arithmetic
        or ``jax.numpy``. Write a χ or φ that vanishes as a plain ``0``.
        """
        raise NotImplementedError(f"{type(self).__name__} must define gig(n_tasks, group_size).")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(1, 1)

    def _check(self, n_tasks: int, group_size: int) -> None:
        started = self._with({name: span.start for name, span in self._learnt().items()})
        omega, chi, phi = map(float, started.gig(n_tasks, group_size))
        for broken, need in [
            (not chi >= 0, f"chi must not be negative; got {chi:g}"),
            (not phi >= 0, f"phi must not be negative; got {phi:g}"),
            (chi == 0 and phi == 0, "chi or phi must be positive"),
            (chi == 0 and not omega > 0, f"omega must be positive when chi is 0; got {omega:g}"),
            (phi == 0 and not omega < 0, f"omega must be negative when phi is 0; got {omega:g}"),
        ]:
            if broken:
                raise ValueError(f"{type(self).__name__}: {need}.")


class StudentT(Prior):
    """γ ~ Gamma(ω, rate φ/2): weights are Student-t with 2ω degrees of freedom."""

    omega: float | None = learnt(1.0, low=_SMALLEST_SHAPE, high=_LARGEST_SHAPE)
    phi: float | None = learnt(1.0)

    def gig(self, n_tasks: int, group_size: Any) -> tuple[Any, Any, Any]:
        """Return (ω, 0, φ)."""
        return self.omega, 0, self.phi


class ARD(Prior):
    """Automatic relevance determination: the Jeffreys limit p(γ) ∝ 1/γ. NUTS refuses it."""

    _is_proper: ClassVar[bool] = False

    def gig(self, n_tasks: int, group_size: Any) -> tuple[Any, Any, Any]:
        """Return (10⁻¹⁰, 0, 10⁻¹⁰)."""
        return 1e-10, 0, 1e-10


class VarianceGamma(Prior):
    """1/γ ~ Gamma(−ω, rate χ/2) with ω < 0. A small −ω behaves like spike and slab."""

    omega: float | None = learnt(-0.3, low=-_LARGEST_SHAPE, high=-_SMALLEST_SHAPE)
    chi: float | None = learnt(1.0)

    def gig(self, n_tasks: int, group_size: Any) -> tuple[Any, Any, Any]:
        """Return (ω, χ, 0)."""
        return self.omega, self.chi, 0


class Laplace(Prior):
    """An exponential variance, 1/γ ~ Exponential(rate χ/2)."""

    chi: float | None = learnt(1.0)

    def gig(self, n_tasks: int, group_size: Any) -> tuple[Any, Any, Any]:
        """Return (−1, χ, 0)."""
        return -1.0, self.chi, 0


class GroupLasso(Prior):
    """The Bayesian group lasso: given Ω and Σ, a block's density is ∝ exp(−√χ ‖W_i‖)."""

    chi: float | None = learnt(1.0)

    def gig(self, n_tasks: int, group_size: Any) -> tuple[Any, Any, Any]:
        """Return (−(P·D_i + 1)/2, χ, 0)."""
        return -(n_tasks * group_size + 1) / 2, self.chi, 0


class NormalInverseGaussian(Prior):
    """An inverse Gaussian variance, ω = 1/2."""

    chi: float | None = learnt(1.0)
    phi: float | None = learnt(1.0)

    def gig(self, n_tasks: int, group_size: Any) -> tuple[Any, Any, Any]:
        """Return (1/2, χ, φ)."""
        return 0.5, self.chi, self.phi


class GIG(Prior):
    """The whole family: weights follow the generalised hyperbolic law of eq. 5."""

    omega: float | None = learnt(0.0, low=-_LARGEST_SHAPE, high=_LARGEST_SHAPE)
    chi: float | None = learnt(1.0)
    phi: float | None = learnt(1.0)

    def gig(self, n_tasks: int, group_size: Any) -> tuple[Any, Any, Any]:
        """Return (ω, χ, φ)."""
        return self.omega, self.chi, self.phi

    def _learnt(self) -> dict[str, Range]:
        spans = super()._learnt()
        if "omega" in spans and 0 in (self.chi, self.phi):
            limit = StudentT() if self.chi == 0 else VarianceGamma()
            spans["omega"] = limit._learnt()["omega"]
        return spans


class Custom(Prior):
    """Any positive scalar NumPyro distribution for γ. It works with NUTS and EP, not with VI."""

    distribution: Any

    def __init__(self, distribution: Any):
        from numpyro.distributions import Distribution

        if not isinstance(distribution, Distribution):
            raise TypeError(f"Custom needs a NumPyro distribution; got {distribution!r}.")
        if distribution.shape() != ():
            raise ValueError(f"Custom needs a scalar distribution; got {distribution.shape()}.")
        support: Any = distribution.support
        if support.is_discrete or not getattr(support, "lower_bound", -1) >= 0:
            raise ValueError(
                "Custom needs a continuous distribution on positive numbers, as γ is a precision; "
                f"{type(distribution).__name__} has support {support}."
            )
        object.__setattr__(self, "distribution", distribution)

    def __repr__(self) -> str:
        law = self.distribution
        values = (f"{name}={getattr(law, name, '?')}" for name in law.arg_constraints)
        return f"Custom({type(law).__name__}({', '.join(values)}))"

    def _check(self, n_tasks: int, group_size: int) -> None:
        """The distribution was checked when it was given."""


class _Described(Prior):
    """What a saved file keeps of a user's own prior."""

    description: str

    def __post_init__(self) -> None:
        """There are no numbers to check."""

    def __repr__(self) -> str:
        return self.description

    def gig(self, n_tasks: int, group_size: Any) -> tuple[Any, Any, Any]:
        raise ValueError(
            f"The file holds only a description of the prior {self.description}. To fit or "
            "simulate, declare it again: dataclasses.replace(posterior.model, prior=...)."
        )


class InverseWishart(Declaration):
    """Ω_i ~ InverseWishart(D_i + υ − 1, λI), the covariance within a group of features.

    A group of one feature has Ω_i = 1 unless ``singletons`` is true, because there Ω_i is only
    a second scale and takes over the job of γ_i.
    """

    upsilon: float | None = learnt(4.0, low=1e-2, high=1e2)
    lambda_: float | None = learnt(4.0)
    singletons: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in [("upsilon", self.upsilon), ("lambda_", self.lambda_)]:
            if value is not None and value <= 0:
                raise ValueError(f"InverseWishart: {name} must be positive; got {value:g}.")
