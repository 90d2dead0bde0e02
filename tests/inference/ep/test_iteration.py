"""An iteration gives a new state, and never writes into the old one."""

import numpy as np
from ep_helpers import third_iteration
from helpers import small_problem


def test_labels_and_missing_targets_leave_the_last_state_as_it_was():
    X, Y, _ = small_problem()
    Y[:, 0] = Y[:, 0] > 0
    Y[::3, 1] = np.nan
    likelihood = ["probit", "gaussian", "gaussian"]
    _, state, iterate = third_iteration(X, Y, noise="per_task", likelihood=likelihood)
    has_moved = np.diag(iterate.state.working.noise) != np.diag(state.working.noise)
    assert list(has_moved) == [False, True, True]
