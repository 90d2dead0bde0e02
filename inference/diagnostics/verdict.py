"""Saying in words whether two posteriors agree, and if they do not, in what and why."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..posterior.factors import Draws
from .monte_carlo import Difference, Finding
from .sampler_health import MAX_R_HAT, MIN_EFFECTIVE_SIZE, Health

# Two weights are linked if the absolute value of their posterior correlation is above this...
_MIN_LINK = 0.4
# ...and a posterior leaves the link out if it has less than this proportion of that correlation.
_MAX_KEPT_PROPORTION = 0.5
# A correlation must also be this many robust standard errors from zero. With heavy tails, a single
# draw could otherwise make it.
_MIN_Z_OF_LINK = 5.0
# Links are sought for this many weights, those whose standard deviations fall furthest short.
_N_NARROWEST_WEIGHTS = 5
# This is added to a sum of squares, which is zero for a weight that never varies.
_TINY = 1e-300

# A sampler has draws of these, and EP or VI may hold them fixed.
_POINT_ESTIMATES = {"task_correlation": "Σ", "noise_variance": "the noise"}


class Side(NamedTuple):
    """This is what a verdict needs to know of one of the two posteriors."""

    name: str  # by which the verdict calls it
    method: str
    draws: Draws  # in the user's units, (chain, draw, ...)
    health: Health | None  # only for a sampler
    converged: bool | None  # as the fit itself reports; None for draws that come without a fit


def _joined(parts: Sequence[str]) -> str:
    return parts[0] if len(parts) == 1 else f"{', '.join(parts[:-1])} and {parts[-1]}"


# What cannot be judged.


def untrusted_quantities(side: Side) -> list[str]:
    """List the quantities whose draws are too poor to show a difference, or to rule one out."""
    if side.health is None:
        return []
    return list(side.health.mixing) if side.health.has_diverged else side.health.unmixed


def _health_sentences(side: Side) -> list[str]:
    health = side.health
    if health is None:
        return []
    if health.has_diverged:
        return [
            f"Nothing can be judged, as {health.divergent_proportion:.1%} of the transitions of "
            f"{side.name} diverged. Raise target_accept."
        ]
    if not health.unmixed:
        return []
    r_hat = max(health.mixing[name].r_hat for name in health.unmixed)
    effective_size = min(health.mixing[name].effective_size for name in health.unmixed)
    sentences = [
        f"The chains of {side.name} have not mixed in {_joined(health.unmixed)}, which cannot be "
        f"judged: R-hat reaches {r_hat:.2f} (the limit is {MAX_R_HAT}), and the effective sample "
        f"size falls to {effective_size:.0f} (the limit is {MIN_EFFECTIVE_SIZE})."
    ]
    if side.converged:
        sentences.append("That fit says that it converged, but its own rule checks less than this.")
    return [*sentences, "Ask for more draws."]


# Why they differ.


def _correlations_with(draws: np.ndarray, feature: int) -> np.ndarray:
    """Correlate one weight with the other weights of its task, (D,), from (chain, draw, D).

    A correlation that the draws do not clearly show is given as zero.
    """
    deviations = (draws - draws.mean((0, 1))).reshape(-1, draws.shape[-1])
    norms = np.sqrt((deviations**2).sum(0) + _TINY)
    products = deviations[:, [feature]] * deviations
    is_clear = products.sum(0) ** 2 > _MIN_Z_OF_LINK**2 * (products**2).sum(0)
    is_clear[feature] = False
    return np.where(is_clear, products.sum(0) / (norms[feature] * norms), 0.0)


def _lost_correlation(
    judged: Side, reference: Side, weights: Difference, features: Sequence[str]
) -> str | None:
    """Look for a weight that is too narrow because its link to another weight is left out."""
    narrowest = np.argsort(weights.ratios)[:_N_NARROWEST_WEIGHTS]
    for entry in weights.entries[narrowest[weights.ratios[narrowest] < 1]]:
        task, feature = divmod(entry, len(features))
        in_reference = _correlations_with(reference.draws["W"][:, :, task], feature)
        partner = int(np.abs(in_reference).argmax())
        link = in_reference[partner]
        kept = _correlations_with(judged.draws["W"][:, :, task], feature)[partner]
        if abs(link) > _MIN_LINK and kept / link < _MAX_KEPT_PROPORTION:
            return (
                f"correlated features can trade an effect, and {judged.name} leaves that out (the "
                f"weights of {features[feature]!r} and {features[partner]!r} have a correlation "
                f"of {link:.2f} under {reference.name}, and {kept:.2f} under {judged.name})"
            )
    return None


def _has_varying_draws(side: Side, site: str) -> bool:
    return site in side.draws and bool(np.ptp(side.draws[site], axis=(0, 1)).any())


def likely_causes(
    judged: Side,
    reference: Side,
    findings: Mapping[str, Finding],
    weights: Difference | None,
    features: Sequence[str],
    differing_fields: Sequence[str],
) -> list[str]:
    """List what could explain the findings, as far as the two posteriors show it."""
    narrow = [name for name, finding in findings.items() if min(finding.ratios, default=1) < 1]
    causes = []
    if differing_fields:
        causes.append(f"the two models differ in {_joined(differing_fields)}")
    causes += [
        f"{side.name} has not converged" for side in (judged, reference) if side.converged is False
    ]
    if "W" in narrow and weights is not None:
        lost_correlation = _lost_correlation(judged, reference, weights, features)
        causes += [] if lost_correlation is None else [lost_correlation]

    held_fixed = [
        description
        for site, description in _POINT_ESTIMATES.items()
        if _has_varying_draws(reference, site) and not _has_varying_draws(judged, site)
    ]
    if held_fixed and judged.health is None:
        causes.append(
            f"{judged.name} has a point estimate of {_joined(held_fixed)}, where "
            f"{reference.name} has draws"
        )
    if "task_correlation" in narrow and judged.method == "vi":
        causes.append(f"the guide of {judged.name} takes Σ as independent of the weights")
    return causes


# The verdict.


def _description(name: str, finding: Finding) -> str:
    parts = []
    if finding.shift is not None:
        parts.append(f"means up to {finding.shift:.2f} standard deviations apart")
    if finding.median_ratio is not None:
        parts.append(f"a median std ratio of {finding.median_ratio:.2f}")
    if finding.worst_ratio not in (None, finding.median_ratio):
        parts.append(f"a std ratio of {finding.worst_ratio:.2f} at worst")
    return f"{name} ({', '.join(parts)})"


def write_verdict(
    judged: Side, reference: Side, findings: Mapping[str, Finding], causes: Sequence[str]
) -> str:
    """Write the verdict. ``findings`` has every quantity that can be judged."""
    agreeing = [name for name, finding in findings.items() if finding.is_empty]
    differing = {name: finding for name, finding in findings.items() if not finding.is_empty}
    slight = [name for name, finding in differing.items() if finding.is_small]
    large = [_description(name, found) for name, found in differing.items() if name not in slight]
    health_sentences = [*_health_sentences(judged), *_health_sentences(reference)]

    clauses = []
    if large:
        clauses.append(f"disagree in {_joined(large)}")
    if slight:
        clauses.append(f"differ slightly, but beyond Monte Carlo error, in {_joined(slight)}")
    if agreeing:
        where = f" in {_joined(agreeing)}" if differing or health_sentences else ""
        clauses.append(f"agree within Monte Carlo error{where}")

    sentences = [f"The two fits {'; they '.join(clauses)}."] if clauses else []
    if differing and causes:
        sentences.append(f"The likely cause is that {'; also, '.join(causes)}.")
    return " ".join([*health_sentences, *sentences])
