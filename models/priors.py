"""This module declares the priors, which users reach as ``sbmtl.priors``.

A ``Prior`` is the distribution of γ, the precision of a group's weights. A large γ shrinks the
whole group to zero, so this distribution decides how sparse the weights are. The paper's priors all
belong to the generalised inverse Gaussian (GIG) family, whose parameters are ω, χ and φ.

The command line lists the priors without loading NumPy or JAX, so this module imports NumPyro only
inside functions.
"""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

from ._constants import TAIL_HYPERPRIOR_STD
from ._covariance_priors import Covariance, GraphicalLasso, InverseWishart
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
    "Covariance",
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

# The parameters (ω, χ, φ) of a GIG. Each is a number, a NumPy array or a JAX array.
type GigParameters = tuple[Any, Any, Any]

# What a method must be able to handle to fit a prior. See ``family_of``.
type Family = Literal["gig", "improper", "density", "point_mass", "coupled"]

# The learnt shape of a gamma distribution is at least this, since zero would make it improper.
_MIN_SHAPE = 1e-6

# It is at most this, since the best shape can be infinite, which is a Gaussian prior.
_MAX_SHAPE = 20.0

# ARD's improper prior is represented by a gamma distribution whose ω and φ are this near to zero.
_ARD_PARAMETER = 1e-10

# A prior's site cannot take any of these names. The model's sites have the first set of them, and
# ArviZ's dimensions have the second.
_MODEL_SITE_NAMES = {
    "B",
    "V",
    "W",
    "W_shared",
    "Y",
    "Z",
    "annotation_effects",
    "background_variance",
    "first_task",
    "gamma",
    "included",
    "intercepts",
    "lambda_",
    "later_tasks",
    "log_gamma",
    "mu",
    "noise_variance",
    "scale",
    "shrinkage",
    "task_correlation",
    "task_covariance",
    "task_rate",
    "task_rate_proportions",
    "task_specific_scale",
    "tau",
    "upsilon",
}
_DIMENSION_NAMES = {"chain", "draw", "feature", "feature_group", "group", "rank", "row", "task"}
TAKEN_NAMES = _MODEL_SITE_NAMES | _DIMENSION_NAMES


class Prior(Declaration):
    """This is the base class of the priors of γ, the precision of a group's weights.

    To add a prior, declare each hyperparameter as an annotated attribute, and define one method.
    Define :meth:`standard_deviation` or :meth:`precision` for an arbitrary density, or :meth:`gig`
    for a member of the paper's family, which has closed forms. To write the prior as NumPyro
    statements, in which the groups can depend on each other, define :meth:`sample_precisions`.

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
            The number of tasks P.
        group_size
            The number of features in the group, D_i. It can be an array, and JAX can be tracing the
            learnt values, so use only arithmetic or ``jax.numpy``.

        Returns
        -------
        tuple
            The parameters (ω, χ, φ). If χ or φ vanishes, write it as a plain ``0``.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define precision(self, n_tasks, group_size), or with the "
            "same arguments standard_deviation, gig or sample_precisions."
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
            A continuous distribution on the positive numbers, or on an interval of them.
        """
        from .distributions import GIG

        return GIG(*self.gig(n_tasks, group_size))

    def standard_deviation(self, n_tasks: int, group_size: Any) -> "Distribution":
        """Give the distribution of γ^(−1/2), in place of :meth:`precision`.

        Parameters
        ----------
        n_tasks, group_size
            As for :meth:`gig`.

        Returns
        -------
        numpyro.distributions.Distribution
            A continuous distribution on the positive numbers, or on an interval of them.
        """
        raise NotImplementedError

    def sample_precisions(self, n_tasks: int, group_sizes: Any) -> Any:
        """Draw every group's γ at once, by NumPyro statements of your own.

        Parameters
        ----------
        n_tasks
            The number of tasks P.
        group_sizes
            The number of features in each group, as a NumPy array, (Q,).

        Returns
        -------
        jax.Array
            The precision γ of each group, (Q,).
        """
        raise NotImplementedError

    def __post_init__(self) -> None:
        super().__post_init__()
        check_density(self, n_tasks=1, group_size=1)


# --- The paper's family, in which γ has a GIG distribution ---


class StudentT(Prior):
    """The weights are Student-t, because their precision is γ ~ Gamma(ω, rate φ/2).

    Parameters
    ----------
    omega
        Half the degrees of freedom, which must be positive. A smaller value gives heavier tails.
    phi
        A positive number that is proportional to the square of the weights' scale.
    """

    omega: float | None = learnt(1.0, low=_MIN_SHAPE, high=_MAX_SHAPE, spread=TAIL_HYPERPRIOR_STD)
    phi: float | None = learnt(1.0)

    def gig(self, n_tasks: int, group_size: Any) -> GigParameters:
        return self.omega, 0, self.phi


class ARD(Prior):
    """Automatic relevance determination has the Jeffreys prior, p(γ) ∝ 1/γ.

    This prior is improper, so NUTS refuses it.
    """

    def gig(self, n_tasks: int, group_size: Any) -> GigParameters:
        return _ARD_PARAMETER, 0, _ARD_PARAMETER


class VarianceGamma(Prior):
    """The variance of the weights has a gamma distribution, 1/γ ~ Gamma(−ω, rate χ/2).

    Depending on ω, this ranges from nearly a spike and slab to nearly a Gaussian prior.

    Parameters
    ----------
    omega
        A negative number. The nearer it is to zero, the fewer groups are active.
    chi
        A positive number. A larger value gives smaller weights.
    """

    omega: float | None = learnt(-0.3, low=-_MAX_SHAPE, high=-_MIN_SHAPE)
    chi: float | None = learnt(1.0)

    def gig(self, n_tasks: int, group_size: Any) -> GigParameters:
        return self.omega, self.chi, 0


class Laplace(Prior):
    """The weights are Laplace, because their variance is 1/γ ~ Exponential(rate χ/2).

    Parameters
    ----------
    chi
        A positive number. A larger value gives smaller weights.
    """

    chi: float | None = learnt(1.0)

    def gig(self, n_tasks: int, group_size: Any) -> GigParameters:
        return -1.0, self.chi, 0


class GroupLasso(Prior):
    """This is the Bayesian group lasso. Given Ω and Σ, a block's density is ∝ exp(−√χ ‖W_i‖).

    Parameters
    ----------
    chi
        The square of the lasso's penalty, which must be positive.
    """

    chi: float | None = learnt(1.0)

    def gig(self, n_tasks: int, group_size: Any) -> GigParameters:
        return -(n_tasks * group_size + 1) / 2, self.chi, 0


class NormalInverseGaussian(Prior):
    """The variance of the weights has an inverse Gaussian distribution, which is the case ω = 1/2.

    Parameters
    ----------
    chi, phi
        Two positive numbers. The mean variance is √(φ/χ), and a small χφ gives heavy tails.
    """

    chi: float | None = learnt(1.0)
    phi: float | None = learnt(1.0)

    def gig(self, n_tasks: int, group_size: Any) -> GigParameters:
        return 0.5, self.chi, self.phi


class GIG(Prior):
    """This is the whole family, whose weights are generalised hyperbolic, as in the paper's eq. 5.

    Parameters
    ----------
    omega
        The order, which can have either sign.
    chi, phi
        Two numbers that are not negative. With ``chi=0`` this prior is :class:`StudentT`, and with
        ``phi=0`` it is :class:`VarianceGamma`.
    """

    omega: float | None = learnt(0.0, low=-_MAX_SHAPE, high=_MAX_SHAPE)
    chi: float | None = learnt(1.0)
    phi: float | None = learnt(1.0)

    def gig(self, n_tasks: int, group_size: Any) -> GigParameters:
        return self.omega, self.chi, self.phi

    def _range(self, field: dataclasses.Field) -> Range:
        """Keep ω to the sign that gives a proper density, if χ or φ is fixed at zero."""
        if field.name == "omega" and self.chi == 0:
            return learnt_ranges(StudentT())["omega"]
        if field.name == "omega" and self.phi == 0:
            return learnt_ranges(VarianceGamma())["omega"]
        return super()._range(field)


# --- Priors outside that family ---


class Horseshoe(Prior):
    """The horseshoe shrinks small weights hard, and large weights hardly at all.

    The standard deviation of a group's weights is γ^(−1/2) ~ HalfCauchy(scale).

    Parameters
    ----------
    scale
        A positive number. The smaller it is, the fewer groups are active.
    """

    scale: float | None = learnt(0.1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("scale")

    def precision(self, n_tasks: int, group_size: Any) -> "Distribution":
        from ._numpyro.precisions import horseshoe

        return horseshoe(self.scale)


class RegularizedHorseshoe(Horseshoe):
    """This adds 1/slab² to the horseshoe's γ, so no group's standard deviation exceeds the slab.

    Parameters
    ----------
    scale
        As for :class:`Horseshoe`.
    slab
        The limit on the standard deviation, which must be positive.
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
        The probability that a group is not zero. It must be above 0, and at most 1.
    scale
        The median standard deviation of the weights of a group that is not zero. It must be
        positive.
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
    """This gives γ a fixed density of your choice.

    To learn a hyperparameter of that density, subclass :class:`Prior` instead.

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

    The total is R² ~ Beta(a, b), and the groups' proportions of it have a Dirichlet distribution.
    Declare ``hold_scale=True``, so that R² keeps its meaning.

    Parameters
    ----------
    a, b
        Two positive numbers. The mean of R² is a/(a + b).
    concentration
        The concentration of the Dirichlet, which must be positive. The smaller it is, the fewer
        groups have most of R².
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
        # Independent gamma variables, divided by their sum, have a Dirichlet distribution.
        shares_prior = Gamma(self.concentration).expand(group_sizes.shape).to_event(1)
        shares: Any = numpyro.sample("shares_base", shares_prior)
        # A group's part of R² is spread over its features, and γ is the inverse of the result.
        return group_sizes * shares.sum() / (r_squared * shares)


class ByGroup(Prior):
    """This gives different groups different priors, each of which learns separate hyperparameters.

    Parameters
    ----------
    priors
        A dict of priors. A key is a group's label or, failing that, its position. It can also be a
        tuple of labels or positions.
    default
        The prior of all other groups.

    Examples
    --------
    >>> from sbmtl import priors
    >>> priors.ByGroup({("age", "sex"): priors.Laplace()}, default=priors.Horseshoe())
    ByGroup({('age', 'sex'): Laplace()}, default=Horseshoe())
    """

    keys: tuple[tuple[Any, ...], ...]  # the groups that each listed prior is for
    parts: tuple[Prior, ...]  # the default, followed by the listed priors

    def __init__(self, priors: Mapping[Any, Prior], default: Prior):
        if not isinstance(priors, Mapping):
            raise TypeError(f"ByGroup needs a dict of priors by group; got {priors!r}.")
        parts = (default, *priors.values())
        for part in parts:
            if not isinstance(part, Prior):
                raise TypeError(f"ByGroup needs instances such as priors.Laplace(); got {part!r}.")
            if isinstance(part, ByGroup) or family_of(part) in ("improper", "coupled"):
                raise ValueError(f"ByGroup needs proper priors of one group's γ; got {part!r}.")
        keys = tuple(tuple(key) if isinstance(key, tuple | range) else (key,) for key in priors)
        object.__setattr__(self, "keys", keys)
        object.__setattr__(self, "parts", parts)

    def __repr__(self) -> str:
        priors = brief(dict(zip(self.keys, self.parts[1:], strict=True)))
        return f"ByGroup({priors}, default={self.parts[0]!r})"

    def _learnt_ranges(self) -> dict[str, Range]:
        """Gather the learnt hyperparameters of all the parts, under prefixed names."""
        ranges = {}
        for prefix, part in parts_of(self).items():
            for name, value_range in learnt_ranges(part).items():
                ranges[prefix + name] = value_range
        return ranges

    def _with_values(self, values: Mapping[str, Any]) -> Self:
        """Pass each value to the part whose prefix it has."""
        parts = []
        for prefix, part in parts_of(self).items():
            part_values = {name: values[prefix + name] for name in learnt_ranges(part)}
            parts.append(with_values(part, part_values))
        return super()._with_values({"parts": tuple(parts)})


class DescribedPrior(Prior):
    """This stands for a user's prior in a loaded model, since a file holds no code."""

    description: str

    def __post_init__(self) -> None:
        """Skip the usual checks, as there are no numbers to check."""

    def __repr__(self) -> str:
        return self.description

    def gig(self, n_tasks: int, group_size: Any) -> GigParameters:
        raise ValueError(
            f"The file holds only a description of the prior {self.description}. To fit or "
            "simulate, declare it again: dataclasses.replace(posterior.model, prior=...)."
        )


# These are the names that saved files and the command line use.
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


# --- Questions about a prior ---


def parts_of(prior: Prior) -> dict[str, Prior]:
    """Return the priors of which a prior is made, keyed by the prefix of their hyperparameters.

    Only a ``ByGroup`` has several parts. Any other prior is its only part, with an empty prefix.
    """
    if not isinstance(prior, ByGroup):
        return {"": prior}
    default, *listed_priors = prior.parts
    parts = {"default_": default}
    for number, part in enumerate(listed_priors, start=1):
        parts[f"part{number}_"] = part
    return parts


def defines(prior: Prior, method_name: str) -> bool:
    """Tell whether a prior overrides a method. A hyperparameter of that name does not count."""
    attribute = getattr(type(prior), method_name)
    return callable(attribute) and attribute is not getattr(Prior, method_name)


def family_of(prior: Prior) -> Family:
    """Say what a method must be able to handle to fit this prior.

    - ``"point_mass"``: a group can be exactly zero.
    - ``"coupled"``: the groups' precisions depend on each other, through ``sample_precisions``.
    - ``"density"``: γ has an arbitrary density, from ``precision`` or ``standard_deviation``.
    - ``"improper"``: the prior is ARD, a limit of the GIG that cannot be normalised.
    - ``"gig"``: γ has a GIG distribution, from ``gig``.
    """
    if any(isinstance(part, SpikeAndSlab) for part in parts_of(prior).values()):
        return "point_mass"
    if type(prior).sample_precisions is not Prior.sample_precisions:
        return "coupled"
    has_density = defines(prior, "precision") or defines(prior, "standard_deviation")
    if has_density or isinstance(prior, ByGroup):
        return "density"
    return "improper" if isinstance(prior, ARD) else "gig"


def has_closed_forms(prior: Prior) -> bool:
    """Tell whether the methods read this prior through ``gig``, and not through ``precision``."""
    return family_of(prior) in ("gig", "improper")


def site_name(declaration: Declaration, name: str) -> str:
    """Return the name of a hyperparameter's site, with a prefix if it is taken, as ``scale`` is."""
    return f"prior_{name}" if name in TAKEN_NAMES and isinstance(declaration, Prior) else name


def check_density(prior: Prior, n_tasks: int, group_size: int) -> None:
    """Refuse a GIG prior whose ω, χ and φ do not give a proper density for such a group.

    Learnt hyperparameters are checked at their initial values. Traced values cannot be checked.
    """
    if not has_closed_forms(prior) or any(map(is_traced, vars(prior).values())):
        return
    initial_values = {name: value_range.start for name, value_range in learnt_ranges(prior).items()}
    parameters = with_values(prior, initial_values).gig(n_tasks, group_size)
    is_sequence = isinstance(parameters, tuple | list)
    if is_sequence and any(map(is_traced, parameters)):
        return
    if not is_sequence or len(parameters) != 3:
        raise TypeError(
            f"{type(prior).__name__}.gig must return (omega, chi, phi); got {parameters!r}. To "
            "give a distribution, define precision() in its place."
        )
    requirement = _unmet_requirement(*map(float, parameters))
    if requirement is not None:
        context = f" for a group of {group_size}" if group_size > 1 else ""
        raise ValueError(f"{type(prior).__name__}: {requirement}{context}.")


def _unmet_requirement(omega: float, chi: float, phi: float) -> str | None:
    """Say why a GIG's parameters do not give a proper density, or return None if they do."""
    # The comparisons are negated so that NaN fails them.
    if not chi >= 0:
        return f"chi must not be negative; got {chi:g}"
    if not phi >= 0:
        return f"phi must not be negative; got {phi:g}"
    if chi == 0 and phi == 0:
        return "chi or phi must be positive"
    if chi == 0 and not omega > 0:
        return f"omega must be positive when chi is 0; got {omega:g}"
    if phi == 0 and not omega < 0:
        return f"omega must be negative when phi is 0; got {omega:g}"
    return None
