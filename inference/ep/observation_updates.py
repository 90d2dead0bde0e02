"""This module turns the sums over the observations into the next working response and noise.

The working response is f + Π⁻¹g, for the fitted values f and the observations' scores g. Regressing
it on the features takes a Newton step with the information Π ⊗ G. The *common precision* Π is the
same in every row, so it is only approximate. At a fixed point, the means are nevertheless those of
the exact scores.

If all tasks are Gaussian and share noise, Π is the mean of the rows' precisions. Otherwise

    Π⁻¹ = LLᵀ + diag(1/t)

as if all the observations of a task had the same site precision t.
"""

from ...models._arrays import Array, Scalar, namespace
from ...models._likelihoods.tasks import TaskLikelihoods
from ..conditionals.loadings import update_loadings
from ..conditionals.working_response import implied_score, newton_step
from ..data.regression import Data, Response, noise_variances
from ..numerics.backend import add, map_arrays, subtract
from . import tuning
from .information import InformationBasis, precondition_score
from .linear import LinearStage, rows_left
from .observation_sites import ObservationSums
from .observations import add_noise_prior
from .state import Settings, State, WorkingState

# If a task's rows differ widely, one iteration aims to cut its precision by at most this factor.
_MAX_PRECISION_FALL = 10
# The step that rescales the fitted values of a label is lengthened by at most this factor.
_MAX_SCALE_STEP_RATIO = 10
# This keeps a shift of zero from being divided by.
_TINY = 1e-300


def _times(matrix: Array, response: Response) -> Response:
    """Multiply each row's vector of tasks by a P×P matrix, in the form of a response."""
    return map_arrays(lambda part: matrix @ part, response)


# --- The model's noise and the likelihoods' parameters ---


def _update_likelihood(
    old: WorkingState,
    sums: ObservationSums,
    linear: LinearStage,
    data: Data,
    damping: Scalar,
    settings: Settings,
    likelihoods: TaskLikelihoods,
) -> WorkingState:
    """Move Ψ, L and the likelihoods' parameters, each no faster than its task's last Newton step.

    A unique noise variance d_p that is learnt moves towards squared errors/degrees of freedom.
    """
    xp = namespace(old.noise)
    step_lengths = xp.minimum(damping, old.step_lengths)
    unique_noise = old.unique_noise

    loadings = old.loadings
    if settings.learns_loadings and sums.factors is not None:
        leverages = 1 - rows_left(linear, data) / data.total
        loadings = update_loadings(
            old.loadings,
            old.loadings_move,
            unique_noise,
            sums.factors.derivatives(old.loadings, linear.tasks.forward, leverages),
            task_rotation=linear.tasks.forward,
            n_rows=data.total,
            step_lengths=step_lengths * tuning.LOADING_DAMPING,
            likelihoods=likelihoods,
            prior_strength=xp.where(old.n_free_steps > 0, tuning.FREE_PRIOR_STRENGTH, 1.0),
        )

    if settings.learns_noise:
        assert sums.noise is not None
        squared_errors, dof = add_noise_prior(
            sums.noise.squared_errors, sums.noise.dof, unique_noise, data
        )
        unique_proportions = unique_noise / xp.diag(old.noise)
        estimate = noise_variances(
            data, squared_errors, dof, settings.noise_structure, unique_proportions
        )
        unique_noise = unique_noise + step_lengths * (estimate - unique_noise)
    unique_noise = xp.where(likelihoods.has_unit_noise, 1 - (loadings**2).sum(1), unique_noise)

    parameters = old.parameters
    if sums.parameter_scores is not None and len(parameters):
        parameters = likelihoods.parameter_step(parameters, sums.parameter_scores, step_lengths)
    return old._replace(
        noise=loadings @ loadings.T + xp.diag(unique_noise),
        loadings=loadings,
        loadings_move=loadings - old.loadings,
        parameters=parameters,
        n_free_steps=xp.maximum(old.n_free_steps - 1, 0),
    )


# --- The common precision ---


def _site_variances(
    old: WorkingState,
    old_diagonal: Array,
    sums: ObservationSums,
    damping: Scalar,
    likelihoods: TaskLikelihoods,
) -> Array:
    """Give the next 1/t, (P,), in Π⁻¹ = LLᵀ + diag(1/t). ``old_diagonal`` is the diagonal of Π.

    t moves so that Π_pp becomes the mean precision of the task's observations, each weighted by the
    variance of its fitted value. Only t moves, because Π is tiny along L, as the true information
    is. If Π were that small along any other direction, a step would overshoot.
    """
    xp = namespace(old_diagonal)
    old_variances = xp.diag(old.response_noise) - (old.loadings**2).sum(1)
    target_diagonal = sums.weighted_precision / sums.variance
    floored_diagonal = xp.maximum(target_diagonal, old_diagonal / _MAX_PRECISION_FALL)
    target_diagonal = xp.where(
        likelihoods.needs_variance_correction, floored_diagonal, target_diagonal
    )

    # 1/Π_pp is 1/t_p plus a term from the other tasks, so this change in 1/t_p meets the target.
    variances = old_variances + 1 / target_diagonal - 1 / old_diagonal
    # That could be negative, so it is at least half of what a proportional change would give.
    variances = xp.maximum(variances, old_variances * old_diagonal / target_diagonal / 2)
    # A label says no more about f than its latent normal variable would.
    variances = xp.maximum(variances, xp.where(likelihoods.has_unit_noise, old.unique_noise, 0.0))
    return 1 / ((1 - damping) / old_variances + damping / variances)


def _follow_noise(covariance: Array, old_noise: Array, new_noise: Array) -> Array:
    """Transform a covariance between the tasks by the map that takes the old noise to the new."""
    xp = namespace(covariance)
    old_root = xp.linalg.cholesky(old_noise)
    new_root = xp.linalg.cholesky(new_noise)
    transform = xp.linalg.solve(old_root.T, new_root.T).T
    return transform @ covariance @ transform.T


def _response_noises(
    old: WorkingState,
    new: WorkingState,
    old_precision: Array,
    sums: ObservationSums,
    n_rows: Scalar,
    damping: Scalar,
    likelihoods: TaskLikelihoods,
) -> tuple[Array, Array]:
    """Give the next Π⁻¹ twice: under the old Ψ, at which the scores were taken, and the new Ψ."""
    xp = namespace(old_precision)
    if sums.factors is not None and sums.factors.precision is not None:
        # The rows' mean precision overstates what they say together. See ``_site_variances``.
        mean_precision = sums.factors.precision / n_rows
        shortfall = sums.variance / sums.weighted_precision - 1 / mean_precision.diagonal()
        mean_precision = xp.linalg.inv(xp.linalg.inv(mean_precision) + xp.diag(shortfall.clip(0)))
        under_old_noise = xp.linalg.inv(old_precision + damping * (mean_precision - old_precision))
        return under_old_noise, _follow_noise(under_old_noise, old.noise, new.noise)

    variances = _site_variances(old, old_precision.diagonal(), sums, damping, likelihoods)
    noise_ratios = xp.where(likelihoods.has_noise, new.unique_noise / old.unique_noise, 1.0)
    under_old_noise = old.loadings @ old.loadings.T + xp.diag(variances)
    under_new_noise = new.loadings @ new.loadings.T + xp.diag(variances * noise_ratios)
    return under_old_noise, under_new_noise


# --- The Newton step ---


def _without_factors(covariance: Array, loadings: Array, likelihoods: TaskLikelihoods) -> Array:
    """Subtract LLᵀ from a covariance, unless all tasks are Gaussian, when Π⁻¹ has no such term."""
    if likelihoods.is_conjugate.all():
        return covariance
    return covariance - loadings @ loadings.T


def _step_lengths(
    state: State,
    linear: LinearStage,
    score: Response,
    old_precision: Array,
    likelihoods: TaskLikelihoods,
) -> Array:
    """Give the proportion of its Newton step that each task takes, (P,), by the secant rule.

    The score has fallen along the last shift of the fitted values. That fall measures the true
    information along the shift, relative to the common precision, and the length is its inverse.
    This shortens the steps of a task whose informative rows are unlike its typical rows. To be
    comparable with shifts, scores are scaled by Π⁻¹ without its term LLᵀ.

    Gaussian tasks that are tied together by their noise all get one length. Any other task is
    judged by the part of its shift that the factors do not take up.
    """
    xp = namespace(old_precision)
    old = state.working
    has_factors = old.loadings.size > 0
    are_tied = has_factors and likelihoods.is_conjugate.all()
    score_scaling = _without_factors(old.response_noise, old.loadings, likelihoods)

    shifts = subtract(linear.fits, state.fits)
    if has_factors and not are_tied:
        remove_factors = score_scaling @ old_precision
        shifts = map_arrays(lambda part: remove_factors @ part, shifts)
    score_fall = shifts.inner(subtract(old.scaled_score, _times(score_scaling, score)))
    shift_squares = shifts.squares()
    if are_tied:
        score_fall = score_fall.sum()
        shift_squares = shift_squares.sum()
    information = score_fall / (shift_squares + _TINY)

    # A change in Ψ moves the score too. So the information is capped, near what it would be if
    # every observation were seen exactly.
    if are_tied:
        whiten = xp.linalg.inv(xp.linalg.cholesky(old.noise))
        largest = xp.linalg.eigvalsh(whiten @ score_scaling @ whiten.T)[-1]
        exact_information = xp.full(len(whiten), largest)
    else:
        noise = xp.diag(_without_factors(old.noise, old.loadings, likelihoods))
        exact_information = xp.diag(score_scaling) / noise
    information = xp.minimum(information, tuning.MAX_SECANT_INFORMATION * exact_information)

    max_lengths = xp.minimum(tuning.MAX_STEP_LENGTH, tuning.MAX_STEP_GROWTH * old.step_lengths)
    lengths = xp.minimum(max_lengths, 1 / xp.maximum(information, 1))
    first_lengths = 1.0 if are_tied else old.unique_noise / xp.diag(old.noise)
    return xp.where(old.step_lengths > 0, lengths, first_lengths)


def _with_scale_step(
    score_gap: Response,
    old_score: Response,
    linear: LinearStage,
    precisions: Array,
    step_lengths: Array,
    scale_information: Array,
    likelihoods: TaskLikelihoods,
) -> Response:
    """Lengthen the part of each label's step that rescales its fitted values f.

    A clear label is informed only by rows near its boundary, which rescaling hardly moves. So the
    information along f is far below the fᵀΠf that the common precision gives it, and the scale
    would creep. The step along f is multiplied by the ratio of the two, each with the prior's
    information added. That is about fᵀg, for the score g that the prior now balances.

    A rare label's f is mostly its intercept, along which a longer step would overshoot. So a binary
    label's step is lengthened only as far as its f varies between the rows.

    The classes of a target are rescaled together. They all take that part at their shortest step
    length, or it would not stay along f.
    """
    xp = namespace(precisions)
    fits = linear.fits
    sums = xp.stack([fits.inner(score_gap), fits.inner(old_score), precisions * fits.squares()])
    shortest_lengths = step_lengths
    for tasks in likelihoods.class_blocks:
        is_in_block = likelihoods.mask_of(tasks)
        sums = xp.where(is_in_block, sums[:, tasks].sum(1, keepdims=True), sums)
        shortest_lengths = xp.where(is_in_block, step_lengths[tasks].min(), shortest_lengths)
    gap_along_fits, score_along_fits, common_information = sums

    from_prior = score_along_fits.clip(0) + _TINY
    ratio = (common_information + from_prior) / (scale_information + from_prior)
    lengthening = xp.where(likelihoods.is_label, ratio.clip(1, _MAX_SCALE_STEP_RATIO) - 1, 0.0)
    of_intercepts = fits.intercepts[:, -1] * fits.response.of_intercepts[:, -1]
    varying_proportion = 1 - of_intercepts / (fits.squares() + _TINY)
    lengthening *= xp.where(likelihoods.is_class, 1.0, varying_proportion**2)
    multiples = lengthening * gap_along_fits / (common_information + _TINY)  # of Πf
    factors = multiples * precisions * shortest_lengths / step_lengths
    return add(score_gap, map_arrays(lambda part: factors[:, None] * part, fits.response))


def update_working_response(
    state: State,
    linear: LinearStage,
    sums: ObservationSums,
    information_basis: InformationBasis | None,
    data: Data,
    damping: Scalar,
    settings: Settings,
    likelihoods: TaskLikelihoods,
) -> WorkingState:
    """Update the noise and the common precision, and move the working response by a Newton step.

    The old working response implies a score at the new fitted values. The step moves that score
    part of the way to the exact one.
    """
    xp = namespace(linear.solution.mean)
    old = state.working
    fitted = linear.fits.response
    old_precision = linear.tasks.forward.T @ linear.tasks.forward
    new = _update_likelihood(old, sums, linear, data, damping, settings, likelihoods)
    inverse_precision, next_response_noise = _response_noises(
        old, new, old_precision, sums, data.total, damping, likelihoods
    )

    step_lengths = _step_lengths(state, linear, sums.score, old_precision, likelihoods)
    old_score = implied_score(old.response, fitted, old_precision)
    score_gap = subtract(sums.score, old_score)
    full_step = score_gap
    if information_basis is not None and sums.information is not None:
        # A task that steps under its own information needs no secant rule.
        full_step = precondition_score(score_gap, information_basis, sums.information, likelihoods)
        fixed_length = xp.minimum(damping, tuning.CAUTIOUS_DAMPING)
        step_lengths = xp.where(likelihoods.has_unbounded_information, fixed_length, step_lengths)
    if sums.scale_information is not None:
        precisions = old_precision.diagonal()
        full_step = _with_scale_step(
            full_step,
            old_score,
            linear,
            precisions,
            step_lengths,
            sums.scale_information,
            likelihoods,
        )

    def next_response(fitted: Array, old_score: Array, score_gap: Array, full_step: Array) -> Array:
        step = step_lengths[:, None] * full_step
        # Along L all tasks take one length, because LLᵀ would magnify any differences between them.
        common_step = step_lengths.mean() * score_gap
        along_loadings = old.loadings @ (old.loadings.T @ (common_step - step))
        return newton_step(fitted, old_score + step, inverse_precision) + along_loadings

    score_scaling = _without_factors(inverse_precision, old.loadings, likelihoods)
    return new._replace(
        response=map_arrays(next_response, fitted, old_score, score_gap, full_step),
        response_noise=next_response_noise,
        step_lengths=step_lengths,
        scaled_score=_times(score_scaling, sums.score),
    )
