"""The one function that runs every fit: read, choose terms, start, run, select, diagnose.

A row of the table in ``methods.py`` says what each way to fit needs from these steps. The steps
return notices, and only this module warns.
"""

import dataclasses
import functools
from typing import NamedTuple

from ..models._model import Model, has_declared_parts
from .checks import warn_unconverged
from .choose_terms.reading import read_source
from .conditionals.statement_search import guide_notices
from .data.problem import Problem, make_problem
from .data.source import Source, with_data_order
from .data.tables import Table
from .data.term_priors import without_term_priors
from .diagnostics.collapse import collapse_notices, sign_of_collapse
from .diagnostics.hyperparameters import hyperparameter_notices
from .diagnostics.narrow_intervals import narrow_interval_notices
from .diagnostics.residuals import check_residuals
from .methods import Method, check_problem, check_supported
from .options import complete_options
from .posterior.building import MethodResult, intercepts_only
from .posterior.counts import with_expected_counts
from .posterior.effects import term_notices
from .posterior.fit import Fit, InitialValues
from .posterior.terms import with_bases_tabulated
from .refusals import Options
from .selection.design_effects.estimate import DesignEffects
from .selection.design_effects.notices import design_effect_notices
from .selection.select import select
from .start import fit_by_ep, initial_values, values_by_ep
from .status import Run, give_warnings


class Inputs(NamedTuple):
    """The user's data, and how to read them."""

    X: Table
    Y: Table
    sample_weight: Table
    impute: bool
    hints: bool = True  # whether a notice may say that a target looks like counts


def run_pipeline(
    method: Method, model: Model, inputs: Inputs, options: Options
) -> tuple[Fit, Source | None]:
    """Fit a model. Also return the data as they were read, unless that was in blocks of columns."""
    options = complete_options(method, options)
    model = with_data_order(without_term_priors(model), inputs.X, inputs.Y)
    check_supported(method, lambda _: model)

    # Read, choose terms, start and run.
    if method.reads_column_blocks:
        source = None
        result = _run_on_column_blocks(method, model, inputs, options)
    else:
        source = _read(method, model, inputs, options)
        result = _fit_source(method, model, source, options)
    problem, fit = result.problem, result.fit

    # Select and diagnose.
    notices = [*problem.notices, *fit.notices]
    if problem.n_tasks:
        fit, design_effects = select(problem, fit)
        notices += design_effect_notices(fit, design_effects)
        notices += _diagnose(model, problem, fit, design_effects)
        fit = with_expected_counts(with_bases_tabulated(fit), problem.source.inputs)
    fit = result.extend_to_all_features(fit)

    given_notices = give_warnings(notices)
    if (message := fit.status.message) is not None:
        given_notices += (message,)
        if not fit.status.converged:
            warn_unconverged(message)
    return dataclasses.replace(fit, notices=given_notices), source


def _read(method: Method, model: Model, inputs: Inputs, options: Options) -> Source:
    """Check, encode and summarise the data, with the columns of any terms."""
    return read_source(
        model,
        inputs.X,
        inputs.Y,
        inputs.sample_weight,
        inputs.impute,
        may_use_gpu=options.get("backend", "numpy") != "numpy",
        hints=inputs.hints,
        takes_offsets=method.takes_offsets,
    )


def _standardize(method: Method, model: Model, source: Source) -> Problem:
    """Put the model and the data into the coordinates that this method works in."""
    return make_problem(
        model,
        source,
        tie_duplicates=method.ties_duplicates,
        orthogonal_groups=method.orthogonal_groups,
        may_correlate=method.can_correlate_noise(source),
    )


def _fit_source(method: Method, model: Model, source: Source, options: Options) -> MethodResult:
    """Run the method once, or in rounds if it cannot learn the parts that are declared in code."""

    def standardize(model: Model) -> Problem:
        return _standardize(method, model, source)

    if not has_declared_parts(model):
        return _start_and_run(method, standardize(model), options)

    from .declared_parts import fit_in_rounds, with_posterior_means  # loads JAX

    problem = standardize(model)
    if method.samples_declared_parts or not problem.n_tasks:
        result = _start_and_run(method, problem, options)
        return with_posterior_means(model, result, standardize)
    check_problem(method, problem, options)
    if options.get("guide") == "auto":
        options = {**options, "guide": "groups"}
    run = functools.partial(_start_and_run, method, options=options)
    return fit_in_rounds(model, problem, standardize, run)


def _start_and_run(method: Method, problem: Problem, options: Options) -> MethodResult:
    """Run the method, from a brief fit by EP if it needs initial values."""
    if not problem.n_tasks:
        return MethodResult(problem, intercepts_only(method.name, problem))
    check_problem(method, problem, options)

    start = None
    earlier_runs: tuple[Run, ...] = problem.source.preliminary_runs
    if method.needs_start:
        start, run = initial_values(problem, orthogonal_groups=method.orthogonal_groups)
        earlier_runs += (run,)

    result = method.run(problem, start, options)
    status = result.fit.status
    status = status._replace(runs=earlier_runs + status.runs)
    notices = (*result.fit.notices, *_collapse_notices(method, result, start, options))
    return result._replace(fit=dataclasses.replace(result.fit, status=status, notices=notices))


def _collapse_notices(
    method: Method, result: MethodResult, start: InitialValues | None, options: Options
) -> list[str]:
    """Warn if a guide has lost the signal that a brief fit by EP finds, or has fitted the noise."""
    problem, fit = result.problem, result.fit
    if not (method.can_collapse and fit.status.converged):
        return []
    orthogonal_groups = method.orthogonal_groups
    guide = options["guide"] if start is None else "groups"
    if start is None:
        start, _ = initial_values(problem, orthogonal_groups=orthogonal_groups)

    # The start is quick to fit, but it has another prior, so it can only raise the suspicion.
    if not sign_of_collapse(problem, fit, start):
        return []
    declared = without_term_priors(problem.declared)
    baseline, _ = values_by_ep(declared, problem, orthogonal_groups=orthogonal_groups)
    return collapse_notices(problem, fit, baseline, guide)


def _run_on_column_blocks(
    method: Method, model: Model, inputs: Inputs, options: Options
) -> MethodResult:
    """Read features that are too many to hold at once, and run the method that screens them."""
    from .variational.screening.reading import read_column_blocks  # few fits need it

    data = read_column_blocks(
        model, inputs.X, inputs.Y, inputs.sample_weight, inputs.impute, options
    )
    return method.run(data, None, options)


def _diagnose(
    declared: Model, problem: Problem, fit: Fit, design_effects: DesignEffects
) -> list[str]:
    """Check the finished fit. Its residuals mean little unless it has converged."""
    notices = hyperparameter_notices(declared, fit.model)
    notices += guide_notices(fit.estimates.statement_guide)
    notices += term_notices(fit)
    if fit.status.converged:
        notices += check_residuals(problem, fit, design_effects)
        notices += narrow_interval_notices(problem, fit, fit_by_ep)
    return notices
