"""Checking the options of a method, and filling in its defaults."""

from typing import Any

from .checks import check_choice, check_count, check_probability, check_stopping, listed
from .methods import Method
from .refusals import Options

_CHOICES: dict[str, tuple[Any, ...]] = {
    "backend": ("auto", "numpy", "jax"),
    "guide": ("auto", "paper", "joint", "groups"),
    "start": ("both", "uniform", "ard"),
    "collapse": (None, True, False),
}

# The options that are whole numbers, each with its least value. Split R-hat needs four draws.
_MIN_COUNTS = {"chains": 1, "warmup": 0, "seed": 0, "draws": 4}


def complete_options(method: Method, given: Options) -> Options:
    """Check the given options, and add the method's defaults for the others."""
    defaults = method.default_options
    if unknown := [name for name in given if name not in defaults]:
        raise TypeError(
            f"{listed(unknown)} is not an option of {method.title}, which takes "
            f"{listed(defaults, len(defaults))}."
        )
    options = {**defaults, **given}
    for name, value in options.items():
        if value is None and defaults[name] is None:
            continue
        if name in _CHOICES:
            check_choice(name, value, _CHOICES[name])
        elif name in _MIN_COUNTS:
            check_count(name, value, _MIN_COUNTS[name])
        elif name == "target_accept":
            check_probability(name, value, 0.9)
    if "max_iter" in options:
        check_stopping(options["max_iter"], options["tol"])
    return options
