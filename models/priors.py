"""The prior variants, which users reach as ``sbmtl.priors``."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

from ._hyperparameters import (
    Declaration,
    Range,
    brief,
    is_traced,
    learnt,
    learnt_ranges,
    with_values,
)

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

__all__ = [
    "ARD",
    "GIG",
    "R2D2",
    "ByGroup",
    "Custom",
    "GraphicalLasso",
    "GroupLasso",
    "Horseshoe",
    "InverseWishart",
    "Laplace",
    "NormalInverseGaussian",
    "Prior",
    "RegularizedHorseshoe",
    "SpikeAndSlab",
    "StudentT",
    "VarianceGamma",
    "learnt",
]

type GigParameters = tuple[Any, Any, Any]
"""(ω, χ, φ): numbers, or arrays of either kind."""
type Family = Literal["gig", "improper", "density", "point_mass", "coupled"]

# The best shape can be infinite (a Gaussian prior), so searches stop here.
_SMALLEST_SHAPE, _LARGEST_SHAPE = 1e-6, 20.0
_TAIL_STD = 0.5
"""Of a hyperparameter that sets how heavy the tails are. With more, they would at times be so heavy
that simulated targets had dozens of digits."""
_TAKEN_NAMES = {
    *("W", "Z", "V", "Y", "B", "mu", "tau", "gamma", "scale", "included", "intercepts"),
    *("noise_variance", "background_variance", "annotation_effects", "log_gamma"),
    *("upsilon", "lambda_", "task_covariance", "task_correlation", "W_shared", "one_task_scale"),
    *("chain", "draw", "row", "task", "feature", "group", "rank"),  # ArviZ's dimensions
}


class Prior(Declaration):
    """Base class of the priors of γ, the precision of a group's weights.

    Declare each hyperparameter as an annotated attribute. Then define :meth:`precision` for any
    density, or :meth:`gig` for one of the paper's family, which has closed forms. A prior
    under which the groups depend on each other defines :meth:`sample_precisions` instead.

    Examples
    --------
    >>> from sbmtl import priors
    >>> class Cauchy(priors.Prior):
    ...     phi: float | None = priors.learnt(1.0)
    ...
    ...     def gig(self, n_tasks, group_size):
    ...         return 0.5, 0, self.phi
    >>> Cauchy(phi=2).gig(3, 1)
    (0.5, 0, 2.0)
    """

    def gig(self, n_tasks: int, group_size: Any) -> GigParameters:
        """Give the parameters of γ's density, which is ∝ γ^(ω−1) exp(−(χ/γ + φγ)/2).

        Parameters
        ----------
        n_tasks
            P.
        group_size
            D_i, the number of features in the group. It can be an array, and learnt values can be
            traced by JAX, so use arithmetic or ``jax.numpy``.

        Returns
        -------
        tuple
            (ω, χ, φ). Write a χ or φ that vanishes as a plain ``0``.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define precision(self, n_tasks, group_size), "
            "gig(self, n_tasks, group_size) or sample_precisions(self, n_tasks, group_sizes)."
        )

    def precision(self, n_tasks: int, group_size: Any) -> "Distribution":
        """Give the distribution of γ.

        Parameters
        ----------
        n_tasks, group_size
            As for :meth:`gig`.

        Returns
        -------
        numpyro.distributions.Distribution
            Continuous, and on the positive numbers or an interval of them.
        """
        from .distributions import GIG

        return GIG(*self.gig(n_tasks, group_size))

    def sample_precisions(self, n_tasks: int, group_sizes: Any) -> Any:
        """Draw every group's γ at once, by NumPyro statements of your own.

        Parameters
        ----------
        n_tasks
            P.
        group_sizes
            The number of features in each group, as a NumPy array, (Q,).

        Returns
        -------
        jax.Array
            γ, (Q,).
        """
        raise NotImplementedError

    def __post_init__(self) -> None:
        super().__post_init__()
        check_density(self, n_tasks=1, group_size=1)


def check_density(prior: Prior, n_tasks: int, group_size: int) -> None:
    """Refuse a variant whose ω, χ and φ are not those of a density for such a group."""
    if not has_closed_forms(prior) or any(map(is_traced, vars(prior).values())):
        return
    starts = {name: span.start for name, span in learnt_ranges(prior).items()}
    parameters = with_values(prior, starts).gig(n_tasks, group_size)
    if isinstance(parameters, tuple | list) and any(map(is_traced, parameters)):
        return
    if not isinstance(parameters, tuple | list) or len(parameters) != 3:
        raise TypeError(
            f"{type(prior).__name__}.gig must return (omega, chi, phi); got {parameters!r}. To "
            "give a distribution, define precision() in its place."
        )
    omega, chi, phi = map(float, parameters)
    where = f" for a group of {group_size}" if group_size > 1 else ""
    for broken, need in [
        (not chi >= 0, f"chi must not be negative; got {chi:g}"),
        (not phi >= 0, f"phi must not be negative; got {phi:g}"),
        (chi == 0 and phi == 0, "chi or phi must be positive"),
        (chi == 0 and not omega > 0, f"omega must be positive when chi is 0; got {omega:g}"),
        (phi == 0 and not omega < 0, f"omega must be negative when phi is 0; got {omega:g}"),
    ]:
        if broken:
            raise ValueError(f"{type(prior).__name__}: {need}{where}.")


class StudentT(Prior):
    """γ ~ Gamma(ω, rate φ/2), which makes the weights Student-t.

    Parameters
    ----------
    omega
        Half the degrees of freedom; positive. The smaller, the heavier the tails.
    phi
        Positive, and proportional to the square of the weights' scale.
    """

    omega: float | None = learnt(1.0, low=_SMALLEST_SHAPE, high=_LARGEST_SHAPE, spread=_TAIL_STD)
    phi: float | None = learnt(1.0)

    def gig(self, n_tasks: int, group_size: Any) -> GigParameters:
        return self.omega, 0, self.phi


class ARD(Prior):
    """Automatic relevance determination: the Jeffreys limit p(γ) ∝ 1/γ. NUTS refuses it."""

    def gig(self, n_tasks: int, group_size: Any) -> GigParameters:
        return 1e-10, 0, 1e-10


class VarianceGamma(Prior):
    """1/γ ~ Gamma(−ω, rate χ/2), which ranges from spike and slab to Gaussian.

    Parameters
    ----------
    omega
        Negative. The nearer to zero, the fewer groups are active.
    chi
        Positive. The larger, the smaller the weights.
    """

    omega: float | None = learnt(-0.3, low=-_LARGEST_SHAPE, high=-_SMALLEST_SHAPE)
    chi: float | None = learnt(1.0)

    def gig(self, n_tasks: int, group_size: Any) -> GigParameters:
        return self.omega, self.chi, 0


class Laplace(Prior):
    """An exponential variance, 1/γ ~ Exponential(rate χ/2).

    Parameters
    ----------
    chi
        Positive. The larger, the smaller the weights.
    """

    chi: float | None = learnt(1.0)

    def gig(self, n_tasks: int, group_size: Any) -> GigParameters:
        return -1.0, self.chi, 0


class GroupLasso(Prior):
    """The Bayesian group lasso: given Ω and Σ, a block's density is ∝ exp(−√χ ‖W_i‖).

    Parameters
    ----------
    chi
        The square of the lasso's penalty; positive.
    """

    chi: float | None = learnt(1.0)

    def gig(self, n_tasks: int, group_size: Any) -> GigParameters:
        return -(n_tasks * group_size + 1) / 2, self.chi, 0


class NormalInverseGaussian(Prior):
    """An inverse Gaussian variance, ω = 1/2.

    Parameters
    ----------
    chi, phi
        Both positive. The mean variance is √(φ/χ), and a small χφ gives heavy tails.
    """

    chi: float | None = learnt(1.0)
    phi: float | None = learnt(1.0)

    def gig(self, n_tasks: int, group_size: Any) -> GigParameters:
        return 0.5, self.chi, self.phi


class GIG(Prior):
    """The whole family: weights follow the generalised hyperbolic distribution of eq. 5.

    Parameters
    ----------
    omega
        The order, of either sign.
    chi, phi
        Not negative. With ``chi=0`` this is :class:`StudentT`, and with ``phi=0``
        :class:`VarianceGamma`.
    """

    omega: float | None = learnt(0.0, low=-_LARGEST_SHAPE, high=_LARGEST_SHAPE)
    chi: float | None = learnt(1.0)
    phi: float | None = learnt(1.0)

    def gig(self, n_tasks: int, group_size: Any) -> GigParameters:
        return self.omega, self.chi, self.phi

    def _range(self, field: dataclasses.Field) -> Range:
        if field.name == "omega" and 0 in (self.chi, self.phi):
            return learnt_ranges(StudentT() if self.chi == 0 else VarianceGamma())["omega"]
        return super()._range(field)


class Horseshoe(Prior):
    """γ^(−1/2) ~ HalfCauchy(scale): small weights are shrunk hard, and large ones hardly at all.

    Parameters
    ----------
    scale
        Positive. The smaller, the fewer groups are active.
    """

    scale: float | None = learnt(0.1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("scale")

    def precision(self, n_tasks: int, group_size: Any) -> "Distribution":
        from ._numpyro.precisions import horseshoe

        return horseshoe(self.scale)


class RegularizedHorseshoe(Horseshoe):
    """The horseshoe's γ plus 1/slab², so that no group's standard deviation exceeds the slab.

    Parameters
    ----------
    scale
        That of :class:`Horseshoe`.
    slab
        Positive.
    """

    slab: float | None = learnt(1.0, spread=1.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("slab")

    def precision(self, n_tasks: int, group_size: Any) -> "Distribution":
        from ._numpyro.precisions import horseshoe

        return horseshoe(self.scale, self.slab)


class SpikeAndSlab(Prior):
    """A group is exactly zero, or has a log-normal variance: ln(1/γ) ~ N(ln scale², 1).

    :meth:`~Prior.precision` gives the slab alone. NUTS cannot fit this prior.

    Parameters
    ----------
    inclusion
        The probability that a group is not zero; above 0 and at most 1.
    scale
        The median standard deviation of its weights if so; positive.
    """

    inclusion: float | None = learnt(0.1, low=1e-8, high=0.999)
    scale: float | None = learnt(1.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("inclusion", "scale")
        if isinstance(self.inclusion, float) and self.inclusion > 1:
            raise ValueError(f"SpikeAndSlab: inclusion must be at most 1; got {self.inclusion:g}.")

    def precision(self, n_tasks: int, group_size: Any) -> "Distribution":
        from ._numpyro.precisions import slab

        return slab(self.scale)


class Custom(Prior):
    """A fixed density for γ. To learn a hyperparameter of it, subclass :class:`Prior`.

    Parameters
    ----------
    distribution
        A scalar, continuous NumPyro distribution on the positive numbers.
    """

    distribution: "Distribution"

    def __init__(self, distribution: "Distribution"):
        from ._numpyro.precisions import check_precision

        check_precision("Custom", distribution, shape=())
        object.__setattr__(self, "distribution", distribution)

    def __repr__(self) -> str:
        from ._numpyro.precisions import describe

        return f"Custom({describe(self.distribution)})"

    def precision(self, n_tasks: int, group_size: Any) -> "Distribution":
        return self.distribution


class R2D2(Prior):
    """The groups divide R², the variance that the features explain, between them.

    R² ~ Beta(a, b), and group i has the proportion φ_i of it, with φ ~ Dirichlet.
    Declare ``hold_scale=True`` for R² to keep its meaning.

    Parameters
    ----------
    a, b
        Both positive. The mean of R² is a/(a + b).
    concentration
        Of the Dirichlet; positive. The smaller, the fewer groups have most of R².
    """

    a: float = 1.0
    b: float = 1.0
    concentration: float = 0.5

    def __post_init__(self) -> None:
        self._require_positive("a", "b", "concentration")

    def sample_precisions(self, n_tasks: int, group_sizes: Any) -> Any:
        import numpyro
        from numpyro.distributions import Beta, Gamma

        r_squared: Any = numpyro.sample("r_squared", Beta(self.a, self.b))
        each = Gamma(self.concentration).expand(group_sizes.shape).to_event(1)
        shares: Any = numpyro.sample("shares_base", each)  # over their sum, they are Dirichlet
        return group_sizes * shares.sum() / (r_squared * shares)


class ByGroup(Prior):
    """A different prior for different groups. Each learns its own hyperparameters.

    Parameters
    ----------
    priors
        By group. A key is a group's label or, failing that, its position; or a tuple of those.
    default
        The prior of all other groups.

    Examples
    --------
    >>> from sbmtl import priors
    >>> priors.ByGroup({("age", "sex"): priors.Laplace()}, default=priors.Horseshoe())
    ByGroup({('age', 'sex'): Laplace()}, default=Horseshoe())
    """

    keys: tuple[tuple[Any, ...], ...]
    parts: tuple[Prior, ...]  # the default, then that of each key

    def __init__(self, priors: Mapping[Any, Prior], default: Prior):
        if not isinstance(priors, Mapping):
            raise TypeError(f"ByGroup needs a dict of priors by group; got {priors!r}.")
        for part in (parts := (default, *priors.values())):
            if not isinstance(part, Prior):
                raise TypeError(f"ByGroup needs instances such as priors.Laplace(); got {part!r}.")
            if isinstance(part, ByGroup) or family_of(part) in ("improper", "coupled"):
                raise ValueError(f"ByGroup needs proper priors of one group's γ; got {part!r}.")
        keys = tuple(tuple(k) if isinstance(k, tuple | range) else (k,) for k in priors)
        object.__setattr__(self, "keys", keys)
        object.__setattr__(self, "parts", parts)

    def __repr__(self) -> str:
        priors = brief(dict(zip(self.keys, self.parts[1:], strict=True)))
        return f"ByGroup({priors}, default={self.parts[0]!r})"

    def _left_out(self) -> dict[str, Range]:
        each = ((prefix, learnt_ranges(part)) for prefix, part in parts_of(self).items())
        return {prefix + name: span for prefix, own in each for name, span in own.items()}

    def _holding(self, values: Mapping[str, Any]) -> Self:
        parts = (
            with_values(part, {name: values[prefix + name] for name in learnt_ranges(part)})
            for prefix, part in parts_of(self).items()
        )
        return super()._holding({"parts": tuple(parts)})


def parts_of(prior: Prior) -> dict[str, Prior]:
    """The priors that it is made of, by the prefix of their hyperparameters' names."""
    if not isinstance(prior, ByGroup):
        return {"": prior}
    return {f"part{k}_" if k else "default_": part for k, part in enumerate(prior.parts)}


class DescribedPrior(Prior):
    """What a saved file keeps of a user's own prior."""

    description: str

    def __post_init__(self) -> None:
        """There are no numbers to check."""

    def __repr__(self) -> str:
        return self.description

    def gig(self, n_tasks: int, group_size: Any) -> GigParameters:
        raise ValueError(
            f"The file holds only a description of the prior {self.description}. To fit or "
            "simulate, declare it again: dataclasses.replace(posterior.model, prior=...)."
        )


class InverseWishart(Declaration):
    """Ω_i ~ InverseWishart(D_i + υ − 1, λI), the covariance within a group of features.

    Parameters
    ----------
    upsilon, lambda_
        Both positive. The larger υ, the nearer Ω_i stays to its mean, λI/(υ − 2).
    singletons
        Give a group of one feature an Ω_i too. By default it has Ω_i = 1, because there Ω_i is
        only a second scale and takes over the job of γ_i.
    """

    upsilon: float | None = learnt(4.0, low=1e-2, high=1e2, spread=_TAIL_STD)
    lambda_: float | None = learnt(4.0)
    singletons: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("upsilon", "lambda_")


class GraphicalLasso(Declaration):
    """A sparse inverse for Σ or for each Ω_i, so that few tasks or features are directly linked.

    Their correlation matrix R has a density ∝ Π_{i<j} (1 + 100·abs(R⁻¹)_ij)^(−penalty). That is the
    adaptive graphical lasso (Wang, 2012): each entry is Laplace, with a gamma rate of its own.

    Parameters
    ----------
    penalty
        Positive. VI and EP keep a link if its squared z-score is over about four times this.
    """

    penalty: float = 2.0

    def __post_init__(self) -> None:
        self._require_positive("penalty")


BUILT_IN: dict[str, type[Prior]] = {
    "variance_gamma": VarianceGamma,
    "student_t": StudentT,
    "laplace": Laplace,
    "ard": ARD,
    "group_lasso": GroupLasso,
    "normal_inverse_gaussian": NormalInverseGaussian,
    "gig": GIG,
    "horseshoe": Horseshoe,
    "regularized_horseshoe": RegularizedHorseshoe,
    "spike_and_slab": SpikeAndSlab,
    "r2d2": R2D2,
}
"""By the name that saved files and the command line use."""


def family_of(prior: Prior) -> Family:
    """What a method must be able to handle to fit this prior."""
    if any(isinstance(part, SpikeAndSlab) for part in parts_of(prior).values()):
        return "point_mass"
    if type(prior).sample_precisions is not Prior.sample_precisions:
        return "coupled"
    method = type(prior).precision  # a user's hyperparameter can have this name
    if isinstance(prior, ByGroup) or (callable(method) and method is not Prior.precision):
        return "density"
    return "improper" if isinstance(prior, ARD) else "gig"


def site_name(declaration: Declaration, name: str) -> str:
    """The site of a hyperparameter. Its own name can be that of another site, as ``scale`` is."""
    return f"prior_{name}" if isinstance(declaration, Prior) and name in _TAKEN_NAMES else name


def has_closed_forms(prior: Prior) -> bool:
    """Whether it is read through ``gig``, and not through ``precision``."""
    return family_of(prior) in ("gig", "improper")
