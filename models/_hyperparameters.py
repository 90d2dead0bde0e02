"""Priors and likelihoods are declarations, whose numbers are either fixed by the user or learnt.

A subclass of ``Declaration`` marks a hyperparameter with ``learnt(...)``. If the user gives it no
number, it stays ``None``, and is learnt within its ``Range``. Searches and samplers work on its
*free scale*, which is ln|value| if the bounds fix its sign, and otherwise the value itself.

The command line lists the priors without loading NumPy, so this module imports NumPy, JAX and
NumPyro only inside functions.
"""

import dataclasses
import math
import numbers
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self, dataclass_transform

if TYPE_CHECKING:
    from numpyro.distributions import Distribution

    from ._arrays import Scalar

# A bound of zero is replaced by this magnitude, so that its logarithm is finite.
_MIN_MAGNITUDE = 1e-30

# An infinite bound is replaced by this magnitude, for the same reason.
_MAX_MAGNITUDE = 1e30

# A density can be infinite at an end of its support, so a bound moves inwards by this fraction.
_SUPPORT_MARGIN = 1e-9

# A learnt value is reported as being at a bound if it is this near to it, on the free scale.
_AT_BOUND_TOLERANCE = 0.03

# A repr stays readable by showing only the shape of anything that has more entries than this.
_MAX_ENTRIES_SHOWN = 12


def brief(value: object) -> str:
    """Format a value for a repr: a float to four figures, and anything long by its shape."""
    if isinstance(value, dict) and len(value) <= _MAX_ENTRIES_SHOWN:
        entries = ", ".join(f"{key!r}: {brief(item)}" for key, item in value.items())
        return "{" + entries + "}"
    shape = (len(value),) if isinstance(value, tuple | list | dict) else getattr(value, "shape", ())
    if callable(shape):  # as that of a NumPyro distribution is
        return type(value).__name__ + "(...)"
    if math.prod(shape) > _MAX_ENTRIES_SHOWN:
        return f"<shape {shape}>"
    if isinstance(value, float):
        return repr(float(f"{value:.4g}"))
    return repr(value)


def is_zero(value: "Scalar") -> bool:
    """Tell whether a parameter is a plain Python zero, which is known before JAX traces it."""
    return isinstance(value, int | float) and value == 0


def is_traced(value: object) -> bool:
    """Tell whether JAX is tracing a value, so that it has a shape but no numbers to check."""
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].core.Tracer)


class Hyperprior(NamedTuple):
    """This is a truncated normal prior on a hyperparameter's free scale.

    The fields can be arrays, to describe several hyperparameters at once.
    """

    centre: Any
    std: Any
    low: Any = -math.inf
    high: Any = math.inf

    def log_density(self, free: Any) -> Any:
        """Return the log density, up to a constant. The caller keeps ``free`` within the bounds."""
        return ((free - self.centre) / self.std) ** 2 / -2


class DeclaredHyperprior(NamedTuple):
    """This gives the user's distribution of a hyperparameter the interface of a ``Hyperprior``.

    The user's distribution is of the value itself, but the fields here are on the free scale.
    """

    centre: float
    std: float  # only a hint, for the length of a sampler's steps
    low: float
    high: float
    value_range: "Range"  # which holds the user's distribution

    def log_density(self, free: Any) -> Any:
        """Return the log density on the free scale. Beyond a bound, return that at the bound."""
        import jax
        import numpy as np

        free = np.clip(free, self.low, self.high)
        with jax.enable_x64(True):
            value = self.value_range.from_free(free)
            log_density_of_value = np.asarray(self.value_range.prior.log_prob(value))
        # If value = ±exp(free), then ln|d value/d free| = free.
        log_jacobian = free if self.value_range.sign else 0.0
        return log_density_of_value + log_jacobian


class Range(NamedTuple):
    """A range says where a learnt hyperparameter starts, and which bounds it keeps.

    The start and the bounds are values of the hyperparameter itself. Searches run on its *free*
    scale: ln|value| when the bounds fix the sign, and otherwise the value itself.
    """

    start: float
    low: float
    high: float
    spread: float  # the standard deviation of the default, normal hyperprior, on the free scale
    prior: Any = None  # a NumPyro distribution of the value, to replace the default hyperprior

    @property
    def sign(self) -> int:
        """Return 1 if the value must be positive, −1 if it must be negative, and otherwise 0."""
        if self.low > 0:
            return 1
        return -1 if self.high < 0 else 0

    @property
    def free_bounds(self) -> list[float]:
        """Return the lower and the upper bound on the free scale."""
        return sorted([self.to_free(self.low), self.to_free(self.high)])

    @property
    def hyperprior(self) -> Hyperprior | DeclaredHyperprior:
        """Return the prior on the free scale: the user's, or else a normal around the start."""
        normal = Hyperprior(self.to_free(self.start), self.spread, *self.free_bounds)
        return normal if self.prior is None else DeclaredHyperprior(*normal, self)

    def is_at_bound(self, value: float) -> bool:
        """Tell whether a value has all but reached a bound.

        On a log scale the tolerance is a proportion of the value. A range that is narrower than 1
        on the free scale has a tolerance that is smaller in proportion.
        """
        low, high = self.free_bounds
        free = self.to_free(value)
        distance_to_bound = min(free - low, high - free)
        return distance_to_bound < _AT_BOUND_TOLERANCE * min(high - low, 1)

    def to_free(self, value: float) -> float:
        """Convert a value to the free scale."""
        return math.log(abs(value)) if self.sign else value

    def from_free(self, free: "Scalar") -> "Scalar":
        """Convert back from the free scale. A power of e works on floats and on either array."""
        return self.sign * math.e**free if self.sign else free


def hyperprior_bounds(prior: Any) -> tuple[float, float]:
    """Check a user's hyperprior, and return finite bounds that lie just within its support."""
    from numpyro.distributions import Distribution

    if not isinstance(prior, Distribution) or prior.shape() or prior.is_discrete:
        raise TypeError(
            "learnt() needs a scalar, continuous NumPyro distribution as its prior, such as "
            f"HalfNormal(1.0); got {prior!r}."
        )
    low = float(getattr(prior.support, "lower_bound", -_MAX_MAGNITUDE))
    high = float(getattr(prior.support, "upper_bound", _MAX_MAGNITUDE))
    low_margin = max(_SUPPORT_MARGIN * abs(low), _MIN_MAGNITUDE)
    high_margin = max(_SUPPORT_MARGIN * abs(high), _MIN_MAGNITUDE)
    return low + low_margin, high - high_margin


def learnt(
    start: float,
    *,
    low: float | None = None,
    high: float | None = None,
    spread: float = 2.0,
    prior: "Distribution | None" = None,
) -> Any:
    """Declare a hyperparameter that is learnt unless the user gives a number.

    Parameters
    ----------
    start
        The value at which the search starts. It is also the centre of the default hyperprior,
        which is normal.
    low, high
        Bounds on the learnt value. By default the value keeps the sign of ``start``.
    spread
        The standard deviation of the default hyperprior. It is on the log scale if the bounds fix
        the sign of the value.
    prior
        A scalar NumPyro distribution, to replace the default hyperprior. Its support gives the
        default bounds. The samplers draw under it, and VI and EP add its log density to their
        objective.

    Returns
    -------
    dataclasses.Field
        The default to give an annotated attribute of a prior, a covariance or a likelihood.
    """
    if prior is not None:
        support_low, support_high = hyperprior_bounds(prior)
        low = support_low if low is None else max(low, support_low)
        high = support_high if high is None else min(high, support_high)
    if low is None:
        low = _MIN_MAGNITUDE if start > 0 else -_MAX_MAGNITUDE
    if high is None:
        high = _MAX_MAGNITUDE if start > 0 else -_MIN_MAGNITUDE
    # A value that only has to keep its sign is searched for on the log scale.
    if low == 0 and high == _MAX_MAGNITUDE:
        low = _MIN_MAGNITUDE
    if high == 0 and low == -_MAX_MAGNITUDE:
        high = -_MIN_MAGNITUDE
    if not low <= start <= high:
        raise ValueError(f"learnt() needs low <= start <= high; got {low}, {start}, {high}.")
    if not spread > 0:
        raise ValueError(f"learnt() needs a positive spread; got {spread}.")
    value_range = Range(start, low, high, spread, prior)
    return dataclasses.field(default=None, metadata={"range": value_range})


def _is_default(value: Any, field: dataclasses.Field) -> bool:
    """Tell whether an attribute has its default value. An array never counts as that."""
    return not getattr(value, "shape", ()) and bool(value == field.default)


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclasses.dataclass(frozen=True)
class Declaration:
    """This is the immutable base class of priors, covariances and likelihoods.

    Every subclass becomes a frozen dataclass, whose annotated attributes are keyword arguments.
    The class has no public methods, so that users can give their hyperparameters any name. The
    functions ``learnt_ranges`` and ``with_values`` take the place of methods.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True, repr=False)(cls)

    def __post_init__(self) -> None:
        """Check each hyperparameter that the user fixed, and store it as a float."""
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if "range" not in field.metadata or value is None or is_traced(value):
                continue
            is_scalar_array = getattr(value, "shape", None) == ()
            number = value.item() if is_scalar_array else value
            is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)
            if not is_number or not math.isfinite(number):
                raise ValueError(
                    f"{type(self).__name__}: {field.name} must be a finite number, "
                    f"or None to learn it; got {value!r}."
                )
            object.__setattr__(self, field.name, float(number))

    def __repr__(self) -> str:
        arguments = [
            f"{field.name}={brief(getattr(self, field.name))}"
            for field in dataclasses.fields(self)
            if not _is_default(getattr(self, field.name), field)
        ]
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _require_positive(self, *names: str) -> None:
        """Raise an error if any of these attributes is fixed at a number that is not positive."""
        for name in names:
            value = getattr(self, name)
            if isinstance(value, int | float) and not value > 0:
                raise ValueError(f"{type(self).__name__}: {name} must be positive; got {value:g}.")

    def _range(self, field: dataclasses.Field) -> Range:
        """Return a hyperparameter's range. A subclass can narrow it, given the other values."""
        return field.metadata["range"]

    def _learnt_ranges(self) -> dict[str, Range]:
        """Implement ``learnt_ranges``. A declaration that contains others overrides this."""
        return {
            field.name: self._range(field)
            for field in dataclasses.fields(self)
            if "range" in field.metadata and getattr(self, field.name) is None
        }

    def _with_values(self, values: Mapping[str, Any]) -> Self:
        """Implement ``with_values``, by making a copy without calling ``__init__``."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **values)
        return copy


def learnt_ranges(declaration: Declaration) -> dict[str, Range]:
    """Return the range of each hyperparameter that the user left to be learnt, by name."""
    return declaration._learnt_ranges()


def with_values[T: Declaration](declaration: T, values: Mapping[str, Any]) -> T:
    """Copy a declaration with these values. They are not checked, so JAX can be tracing them."""
    return declaration._with_values(values)
