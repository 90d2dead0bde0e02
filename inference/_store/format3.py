"""The reader of format 3: format 2, with a form of the weights and of the signals that gives no
training row away, a tag for users' own likelihoods, the factors of the guide ``"groups"``, priors
by group, annotations, the graphical lasso, the sets of single effects, the explained variance, and
terms.
"""

import dataclasses
from typing import Any

from ...models import priors
from .._data.terms import Curve, Exposure, Interactions, RandomEffect
from .._numerics.solver import TaskRotation
from .._results.fit import Chains, Estimates, NestedSets, Schema, Signal, Variants
from .._results.groups import Cavities, GroupFactors, QBackground
from .._results.weights import IndependentWeights
from .._shared.background import Axes
from . import format2
from .document import Saved, reader


def _posterior(**stored: Any) -> Saved:
    saved, signals = format2.read_posterior(**stored), stored["signals"]
    names = "internal_variances", "largest_leverage", "n_rows"
    added = {name: stored["_record"][name] for name in names}
    of_terms = {
        name: stored["_record"]["encoding"][name] for name in ("aside", "terms", "exposure")
    }
    added["encoding"] = dataclasses.replace(saved.fit.preprocessing.encoding, **of_terms)
    fit = dataclasses.replace(
        saved.fit,
        preprocessing=dataclasses.replace(saved.fit.preprocessing, **added),
        signals=signals and {coverage: list(found) for coverage, found in signals},
        sets=stored["sets"],
    )
    return saved._replace(fit=fit)


def _table(values: Any, index: Any, columns: Any) -> object:
    import pandas as pd

    return pd.DataFrame(values, list(index), list(columns))


def _by_group(keys: Any, parts: Any) -> priors.ByGroup:
    return priors.ByGroup(dict(zip(keys, parts[1:], strict=True)), default=parts[0])


_GROUP_FACTORS = (
    "cavities variances probabilities size tasks roots group_covariances loadings residual tau "
    "background"
)
_ESTIMATES = (
    "std lfsr task_covariance noise fit_variance noise_dof n_copies near_copies pip "
    "annotation_effects shared_noise widened_std explained"
)

_ADDED: dict[str, Any] = {
    "posterior": _posterior,
    "independent_weights": reader(IndependentWeights, "mean variance factor chains"),
    "schema": reader(
        Schema,
        "id na_values not_na decimal other_decimal encoding with_minus_nine annotations variants",
    ),
    "variants": reader(Variants, "chromosomes positions alleles"),
    "curve": reader(Curve, "group place knots values std"),
    "interactions": reader(Interactions, "group places scaling waves slopes size curves"),
    "random_effect": reader(RandomEffect, "column place width counts effects variances"),
    "exposure": reader(Exposure, "place mean"),
    "signal": reader(Signal, "features probability purity tasks"),
    "nested_sets": reader(NestedSets, "features ends probabilities purities lfsr"),
    "estimates": reader(Estimates, _ESTIMATES),
    "chains": reader(Chains, "statistics noise_roots is_diagonal chose_length"),
    "group_factors": lambda **stored: (reader(GroupFactors, _GROUP_FACTORS)(**stored), None),
    "cavities": reader(Cavities, "basis precision linear"),
    "task_rotation": reader(TaskRotation, "forward backward variances"),
    "q_background": reader(QBackground, "axes variance response"),
    "axes": reader(Axes, "features spectrum weights"),
    "by_group": _by_group,
    "graphical_lasso": priors.GraphicalLasso,
    "table": _table,
    "own_likelihood": format2.own_likelihood,
}
READERS = format2.READERS | _ADDED
