"""The reader of format 4. The stored names are those in quotes here, and they never change.

To format 3 it adds a fit's status and its selection as records of their own, and the summaries
that a default file holds in place of the products of the features. Its classes are one
multinomial target, so those of an earlier format get a likelihood with a tag of its own.
"""

from collections.abc import Callable
from typing import Any

from ...models._declared_covariances import DescribedCovariance, DescribedDistribution
from ...models._likelihoods.classes import OneAgainstRest
from ...models._random_effects import RandomEffect
from ..data.kernels import Dependence, FourierColumns, Interactions
from ..data.named_products import Product
from ..data.random_effects import Slope
from ..numerics.grid import StatementGuide
from ..posterior.cavities import Cavities, SpecificEffects
from ..posterior.fit import Fit, GeneticVariance, Selection, SelectionSource
from ..posterior.task_specific_factors import BatchComponents, TaskSpecificFactors
from ..status import Reason, Run, Status
from . import format2, format3
from .records import RecordFormat

_SELECTION_FIELDS = (
    "source lfsr std pip explained sets correlations signals interval names_tasks_by_lfsr "
    "design_effects genetic"
)

_ADDED_FIELDS = {
    "encoding": "level_rows unsaved_levels nesting coordinates",
    "schema": "references",
    "curve": "multiplicity",
    "random_effect": "basis slope unexplained",
    "feature_model": "predictable low",
    "grid_scales": "cavities groups",
    "group_factors": "task_specific",
    "independent_weights": "added_variance size_variance centers",
}

RECORDS: dict[str, RecordFormat] = {
    **format3.RECORDS,
    **{tag: format3.RECORDS[tag].with_fields(names) for tag, names in _ADDED_FIELDS.items()},
    "fit": RecordFormat(
        Fit,
        "method model status notices preprocessing weights estimates selection scales chains elbo "
        "schema",
    ),
    "status": RecordFormat(Status, "reason n_iter runs message"),
    "one_against_rest": RecordFormat(OneAgainstRest, ""),
    "product": RecordFormat(Product, "group names places means"),
    "fourier_columns": RecordFormat(
        FourierColumns, "frequencies basis mixing variance typical_proportion"
    ),
    "kernel_interactions": RecordFormat(
        Interactions,
        "group places scaling knots knot_values fourier curves main_effects null_probabilities",
    ),
    "dependence": RecordFormat(Dependence, "group places scaling length_scales fourier"),
    "slope": RecordFormat(Slope, "feature label place mean std"),
    "declared_random_effect": RecordFormat(RandomEffect, "column slopes covariance"),
    "genetic_variance": RecordFormat(GeneticVariance, "covariance std"),
    "run": RecordFormat(Run, "name n_iter reason"),
    "estimates": format3.ESTIMATES.with_fields(
        "count_variance count_ceiling count_factor covariate_weights n_observations statement_guide"
    ),
    "statement_guide": RecordFormat(StatementGuide, "mean log_slopes mixing"),
    "described_distribution": RecordFormat(DescribedDistribution, "description"),
    "described_covariance": RecordFormat(DescribedCovariance, "description matrices"),
    "ep_cavities": RecordFormat(
        Cavities, "precision weighted_mean background_variances tasks specific first_duplicates"
    ),
    "ep_task_specific_effects": RecordFormat(
        SpecificEffects, "groups sizes bins probabilities takes_part mean variance"
    ),
    "task_specific_factors": RecordFormat(
        TaskSpecificFactors, "components eigenvectors slab_variances"
    ),
    "task_specific_components": RecordFormat(
        BatchComponents,
        "groups rate_indices variance_indices log_bayes_factors probabilities takes_part nonempty "
        "mean variance",
    ),
    "selection": RecordFormat(Selection, _SELECTION_FIELDS),
    "selection_with_copies": RecordFormat(
        format2.SelectionWithCopies, f"{_SELECTION_FIELDS} n_copies near_copies"
    ),
}

DECLARATIONS = format3.DECLARATIONS

# These fields are stored as text, and are read back as members of an enumeration.
_ENUMERATIONS = {"reason": Reason, "source": SelectionSource}


def _reader(record_format: RecordFormat) -> Callable[..., object]:
    def read(**stored: Any) -> object:
        for name in _ENUMERATIONS.keys() & stored.keys():
            stored[name] = _ENUMERATIONS[name](stored[name])
        return record_format.read(**stored)

    return read


READERS: dict[str, Any] = format3.READERS | {
    tag: _reader(record_format) for tag, record_format in RECORDS.items()
}
