"""Fitting new tasks from a few rows, with the help of a fit to old ones."""

import dataclasses
from typing import Any

import numpy as np

from ..models._model import Model, with_likelihoods
from .checks import listed
from .data.opening import open_rows
from .data.source import source_of
from .data.tables import Table
from .ep.fit import make_ep_problem
from .methods import EP
from .posterior.fit import Fit
from .posterior.transfer import fit_new_tasks, new_encoding
from .selection.select import select
from .start import fit_by_ep
from .status import WarningNotice


def _search_new_rows(model: Model, X: np.ndarray, Y: np.ndarray) -> Fit:
    """Make an ordinary fit of the new rows, from which a transfer takes its credible sets.

    EP only starts the single effects here, so it need not converge.
    """
    problem = make_ep_problem(model, source_of(model, open_rows(model, X, Y, None, False)))
    fit = fit_by_ep(problem, EP.default_options["max_iter"], EP.default_options["tol"])
    if problem.n_tasks:
        fit, _ = select(problem, fit)
    return dataclasses.replace(fit, notices=problem.notices)


def transfer(old: Fit, X: Table, Y: Table, likelihood: Any, seed: int) -> Fit:
    """Fit the new tasks. The caller warns of the notices that are warnings."""
    model = dataclasses.replace(
        old.model,
        likelihood="gaussian",
        noise="per_task",
        noise_variance=None,
        task_covariance=None,
    )
    old_encoding = old.preprocessing.encoding
    encoding = new_encoding(old_encoding, model, Y, likelihood)
    model = with_likelihoods(model, encoding.target_likelihoods)

    notices = [
        f"This model borrows from a fit to {listed(old_encoding.tasks)}, and is good only as far "
        "as the new targets depend on the same features."
    ]
    if old.model.random_effects:
        notices.append(
            WarningNotice("transfer has no random effects: it takes the new rows as independent.")
        )
    fit = fit_new_tasks(old, model, encoding, X, Y, seed, _search_new_rows)
    return dataclasses.replace(fit, notices=(*notices, *fit.notices))
