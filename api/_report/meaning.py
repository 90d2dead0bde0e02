"""This module says what a weight means, in words and in the user's units.

A weight is described by a *contrast* between two values of its feature. Depending on the task's
likelihood, the contrast gives a difference, a ratio, or a change in a probability. Each *effect*
here is an array of three numbers: the posterior mean, and the two ends of its interval.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from ..inference.data.named_products import TIMES, Product
from ..inference.data.preprocessing import Preprocessing
from ..inference.data.tables import level_name
from ..inference.posterior.contrasts import contrast_of
from ..inference.posterior.fit import Fit
from ..models._likelihoods.classes import means_for_frequencies
from ..models._likelihoods.discrete import MIN_PROBABILITY
from ..models._likelihoods.largest_normal import Maximum
from ..models.likelihoods import (
    Binomial,
    Censored,
    Gaussian,
    Likelihood,
    LogNormal,
    Ordinal,
    StudentT,
)


class _Contrast(NamedTuple):
    """Two values of a feature, each as its distance from the feature's training mean."""

    words: str
    before: float
    after: float


def is_fitted_in_logs(likelihood: Likelihood) -> bool:
    """Say whether the linear predictor is that of the target's logarithm."""
    return isinstance(likelihood, LogNormal) or getattr(likelihood, "log", False)


def describe_effect(fit: Fit, row: Mapping[str, Any]) -> str:
    """Put the weight in a row of the summary into a sentence."""
    if row.get("curved"):
        return f"The effect of {row['feature']} is curved: see the curves below."
    preprocessing = fit.preprocessing
    task_name = row["task"]
    task = preprocessing.encoding.tasks.index(task_name)
    likelihood = preprocessing.likelihoods.by_task[task]
    if isinstance(row.get("reference"), str):
        if row["feature"] not in _levels_by_name(fit):
            return _describe_product_with_reference(fit, row)
        contrast, mean_weights = _contrast_with_reference(fit, row, task)
    else:
        feature = preprocessing.encoding.features.index(row["feature"])
        if feature >= preprocessing.encoding.n_user_features:
            return _describe_product(preprocessing, feature, row)
        contrast, mean_weights = _choose_contrast(preprocessing, feature), fit.coef[:, feature]
    if isinstance(row.get("allele"), str):
        contrast = _Contrast(f"With one more copy of the allele {row['allele']}", -0.5, 0.5)
    weight = _weight_with_interval(row)
    effect = weight * (contrast.after - contrast.before)

    if preprocessing.likelihoods.is_class[task]:
        outcome = _describe_class_change(fit, task, mean_weights, contrast, weight)
    elif preprocessing.likelihoods.is_label[task] or isinstance(likelihood, Ordinal):
        starting_shift = row["coef"] * contrast.before
        outcome = _describe_probability_change(fit, task, starting_shift, effect)
    elif isinstance(likelihood, Binomial):
        outcome = _describe_ratio(f"the ratio of {task_name} to the other trials", effect)
    elif likelihood._is_count:
        outcome = _describe_ratio(f"the rate of {task_name}", effect)
    elif is_fitted_in_logs(likelihood):
        outcome = _describe_ratio(task_name, effect)
    elif isinstance(likelihood, Gaussian | StudentT | Censored):
        outcome = _describe_difference(task_name, effect)
    else:
        outcome = _describe_difference(f"the linear predictor of {task_name}", effect)
    if row.get("interacts"):
        return f"{contrast.words}, {outcome} on average. The effect depends on other features."
    return f"{contrast.words}, {outcome}."


def _weight_with_interval(row: Mapping[str, Any]) -> np.ndarray:
    """Give a row's posterior mean, and the two ends of its interval."""
    return np.array([row["coef"], row["lower"], row["upper"]])


def _levels_by_name(fit: Fit) -> dict[str, tuple[int, str]]:
    """Give the column and the level that each name such as ``arm=drug`` stands for."""
    encoding = fit.preprocessing.encoding
    return {
        f"{category.group}={level}": (column, level)
        for column, category in encoding.categories.items()
        if column not in encoding.aside
        for level in category.levels
    }


def _describe_product_with_reference(fit: Fit, row: Mapping[str, Any]) -> str:
    """Describe how a level changes the weight of a product's other factors."""
    levels = fit.preprocessing.encoding.levels
    name = TIMES + row["feature"] + TIMES
    factor = next(
        factor
        for factor, (column, _) in _levels_by_name(fit).items()
        if TIMES + factor + TIMES in name and row["reference"] in (levels[column] or ())
    )
    others = name.replace(factor + TIMES, "", 1).strip(TIMES)
    weight = _weight_with_interval(row)
    outcome = _describe_difference(f"the weight of {others} on {row['task']}", weight)
    return f"With {factor} rather than {row['reference']}, {outcome}."


def _contrast_with_reference(
    fit: Fit, row: Mapping[str, Any], task: int
) -> tuple[_Contrast, np.ndarray]:
    """Describe a level's contrast with its reference, and give its mean in every task."""
    preprocessing = fit.preprocessing
    encoding = preprocessing.encoding
    reference = row["reference"]
    column, level = _levels_by_name(fit)[row["feature"]]
    category = encoding.categories[column]
    features = encoding.column_of_feature == column
    at_reference = (
        np.equal(category.levels, reference)[-features.sum() :] - preprocessing.x_mean[features]
    )
    means = contrast_of(fit, category.group, level, reference).mean
    before = fit.coef[task, features] @ at_reference / (means[task] or 1)
    return _Contrast(f"With {row['feature']} rather than {reference}", before, before + 1), means


def _describe_product(preprocessing: Preprocessing, feature: int, row: Mapping[str, Any]) -> str:
    """Describe the weight of a named product, as a change that its first factor makes."""
    encoding = preprocessing.encoding
    first_factors = np.hstack([term.places[0] for term, _ in encoding.terms_of(Product)])
    first = first_factors[feature - encoding.n_user_features]
    contrast = _choose_contrast(preprocessing, first)
    effect = _weight_with_interval(row) * (contrast.after - contrast.before)
    others = encoding.features[feature].removeprefix(encoding.features[first] + TIMES)
    outcome = _describe_difference(f"the weight of {others} on {row['task']}", effect)
    return f"{contrast.words}, {outcome}."


def _choose_contrast(preprocessing: Preprocessing, feature: int) -> _Contrast:
    """Choose two values of a feature that a reader would naturally compare."""
    encoding = preprocessing.encoding
    column = encoding.column_of_feature[feature]
    column_name = encoding.columns[column]
    mean = preprocessing.x_mean[feature]

    levels = encoding.levels[column]
    if levels:
        indicator = encoding.features[feature]
        if len(levels) == 2:
            words = f"With {indicator} rather than {levels[0]}"
            return _Contrast(words, before=-mean, after=1 - mean)
        words = f"With {indicator} rather than an average {column_name}"
        return _Contrast(words, before=0.0, after=1.0)

    value_range = preprocessing.feature_model.span[feature]
    if value_range in (0, 1):
        # Compare the whole numbers on either side of the mean, such as 0 and 1.
        fraction = mean % 1
        words = f"With {column_name} at {mean // 1 + 1:g} rather than {mean // 1:g}"
        return _Contrast(words, before=-fraction, after=1 - fraction)

    # Take a round step from the mean: the largest power of ten within half the range.
    step = 10 ** np.floor(np.log10(value_range / 2))
    return _Contrast(f"With {step:g} more of {column_name}", before=0.0, after=step)


def _describe_difference(quantity: str, effect: np.ndarray) -> str:
    """Describe an effect that adds to a quantity."""
    direction = "higher"
    if effect[0] < 0:
        direction = "lower"
        effect = -effect
    lower, upper = np.sort(effect[1:]) + 0.0  # adding zero turns −0 into 0
    return f"{quantity} is {effect[0]:.3g} {direction} ({lower:.3g} to {upper:.3g})"


def _describe_ratio(quantity: str, effect: np.ndarray) -> str:
    """Describe an effect that adds to the logarithm of a quantity."""
    ratio, lower, upper = np.exp(effect)
    return f"{quantity} is {ratio:.3g} times as high ({lower:.3g} to {upper:.3g})"


def _describe_probability_change(
    fit: Fit, task: int, starting_shift: float, effect: np.ndarray
) -> str:
    """Describe an effect on the latent value of a label or an ordinal task.

    If the latent value has the standard deviation s across rows, then shifting it by δ takes the
    average probability from p to Φ(Φ⁻¹(p) + δ/s). The first value of the contrast has the shift
    ``starting_shift``, and the second has that plus the effect.
    """
    event, average_probability = _event_and_probability(fit.preprocessing, task)
    shifts = starting_shift + np.append(0, effect)
    probabilities = ndtr(ndtri(average_probability) + shifts / _latent_std(fit, task))
    return _describe_chances(event, probabilities)


def _describe_class_change(
    fit: Fit, task: int, mean_weights: np.ndarray, contrast: _Contrast, weight: np.ndarray
) -> str:
    """Describe an effect on the probability of a class, which every class's weight bears on.

    Across rows, the latent values are taken for independent normals that give the classes their
    frequencies. The interval is that of this class's ``weight``, with the others at their means.
    """
    encoding = fit.preprocessing.encoding
    tasks = encoding.tasks_of_target[encoding.target_of_task[task]]
    position = tasks.index(task)
    variances = np.array([_latent_std(fit, member) ** 2 for member in tasks])
    frequencies = fit.preprocessing.y_average[tasks].clip(MIN_PROBABILITY)
    mean_weights = mean_weights[tasks]
    before = means_for_frequencies(frequencies, variances) + mean_weights * contrast.before

    weights = np.tile(mean_weights, (len(weight), 1))
    weights[:, position] = weight
    after = before + weights * (contrast.after - contrast.before)
    probabilities = Maximum.of(np.vstack([before, after]), variances).probabilities()
    return _describe_chances(encoding.tasks[task], probabilities[:, position])


def _describe_chances(event: str, probabilities: np.ndarray) -> str:
    """Describe a probability before a contrast and after it, with the interval of the latter."""
    before, after, lower, upper = 100 * probabilities
    return (
        f"the chance of {event} goes from {before:.3g}% to {after:.3g}% "
        f"({lower:.3g}% to {upper:.3g}%)"
    )


def _event_and_probability(preprocessing: Preprocessing, task: int) -> tuple[str, float]:
    """Name the event that a higher latent value makes likelier, and give its probability."""
    encoding = preprocessing.encoding
    task_name = encoding.tasks[task]
    if isinstance(preprocessing.likelihoods.by_task[task], Ordinal):
        return f"a level of {task_name} above the usual", 0.5

    frequency = preprocessing.y_average[task]
    target = encoding.target_of_task[task]
    if len(encoding.tasks_of_target[target]) > 1:
        return task_name, frequency  # the task is one class of several, and is named for it
    positive_label = encoding.classes(target)[1]
    return f"{task_name}={level_name(positive_label)}", frequency


def _latent_std(fit: Fit, task: int) -> float:
    """Give the standard deviation, across training rows, of the value that is cut into levels."""
    preprocessing = fit.preprocessing
    variance_by_source = fit.selection.explained
    if variance_by_source is None:
        variances = np.diag(fit.estimates.noise)
    else:
        variances = variance_by_source.sum(axis=1)
    variance = preprocessing.all_tasks(variances, fill=1.0)[task]
    return float(preprocessing.y_scale[task] * np.sqrt(variance))
