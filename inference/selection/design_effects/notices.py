"""This module names the causes of any large design effects, and the declarations to model them."""

import numpy as np

from ...checks import listed
from ...posterior.fit import Fit
from .estimate import Cause, DesignEffects

# A cause gets a notice if it gives some feature this many times the δ of any cause before it. That
# widens an interval by a fifth.
_MIN_RATIO_TO_NOTICE = 1.44

_FINDINGS = {
    "noise": "The errors are larger in the rows that have extreme values of some features",
    "weights": "The sample weights are unequal, so a few rows carry much of the evidence",
    "order": (
        "Rows that follow each other have like errors, as in a time series, or in a file that is "
        "sorted by subject or site"
    ),
    "neighbours": (
        "Rows that have like features also have like errors, as they do if they come from one "
        "subject, site or batch, or from nearby places"
    ),
    "levels": "The levels of {column!r} differ in their slopes",
    "imputation": "Many missing feature values were filled in with the help of the targets",
}

_DECLARING_LEVELS = (
    "If a column says which rows belong together, name it in random_effects (--random-effects on "
    "the command line)."
)
_ADVICE = {
    "noise": (
        "If the rows differ in size, divide them by it, give positive targets the likelihood "
        "lognormal, or give counts an exposure."
    ),
    "weights": "Survey weights need nothing more.",
    "order": _DECLARING_LEVELS + " If a column holds the time, name it in dependence.",
    "neighbours": _DECLARING_LEVELS + " If some columns are coordinates, name them in dependence.",
    "levels": "To model that, add RandomEffect({column!r}, slopes={names!r}) to random_effects.",
    "imputation": "That takes them to be missing at random, given the rest of their rows.",
}


def _notice(fit: Fit, cause: Cause, is_affected: np.ndarray) -> str:
    encoding = fit.preprocessing.encoding
    by_size = np.argsort(-cause.by_feature, kind="stable")
    columns = encoding.column_of_feature[by_size[is_affected[by_size]]]
    names = list(dict.fromkeys(encoding.columns[column] for column in columns))
    finding = _FINDINGS[cause.kind].format(column=cause.column)
    advice = _ADVICE[cause.kind].format(column=cause.column, names=names[:1])
    return (
        f"{finding}. So the evidence for {listed(names)} was divided by a design effect of up to "
        f"{cause.by_feature[is_affected].max():.1f}. The intervals of the weights and the "
        f"selection allow for this, but prediction intervals do not. {advice}"
    )


def _priority(cause: Cause) -> tuple[bool, float]:
    """Put larger causes first, but neighbours last, as rows in order are neighbours too."""
    return cause.kind == "neighbours", -np.log(cause.by_feature).sum()


def design_effect_notices(fit: Fit, design_effects: DesignEffects) -> list[str]:
    """Give a notice for each cause that matters."""
    preprocessing = fit.preprocessing
    is_named = preprocessing.x_factor > 0
    is_named[preprocessing.encoding.n_user_features :] = False

    notices = []
    explained = np.ones(len(is_named))
    for cause in sorted(design_effects.causes, key=_priority):
        is_affected = is_named & (cause.by_feature > _MIN_RATIO_TO_NOTICE * explained)
        if is_affected.any():
            notices.append(_notice(fit, cause, is_affected))
            explained = np.maximum(explained, cause.by_feature)
    return notices
