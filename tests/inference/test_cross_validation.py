"""``cross_validate`` averages the scores of held-out rows, and explains mistakes in its input."""

import numpy as np
import pandas as pd
import pytest
from helpers import small_problem
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.model_selection import LeaveOneOut

import sbmtl
from sbmtl import Model, priors
from sbmtl.inference.methods import METHODS

N_ROWS = 60
X, Y, _ = small_problem(N_ROWS, 4)

# One label and two continuous targets. Every seventh observation is missing, as is all of row 3.
IS_ILL = Y[:, 0] + 3 * np.sin(np.arange(N_ROWS)) > 0
MIXED = pd.DataFrame({"ill": IS_ILL, "a": Y[:, 1], "b": Y[:, 2]}).astype(float)
MIXED = MIXED.mask(np.arange(MIXED.size).reshape(MIXED.shape) % 7 == 0)
MIXED.iloc[3] = np.nan
MIXED_MODELS = {"mixed": Model(priors.Laplace(), likelihood=["probit", "gaussian", "gaussian"])}


def leave_one_out_scores(model, features, targets):
    scores = []
    for training, held_out in LeaveOneOut().split(features):
        posterior = sbmtl.fit_ep(model, features[training], targets[training])
        scores.append(posterior.log_predictive(features[held_out], targets[held_out]))
    return np.array(scores)


@pytest.mark.slow
def test_cross_validation_is_the_mean_of_held_out_scores():
    models = {
        "fixed noise": Model(priors.Laplace(), noise_variance=1.0),
        "learnt noise": Model(priors.Laplace()),
    }
    features = X[:12]
    targets = Y[:12].copy()
    targets[0, 0] = np.nan
    table = sbmtl.cross_validate(models, features, targets, folds=LeaveOneOut())

    best_scores = leave_one_out_scores(models["learnt noise"], features, targets)
    worse_scores = leave_one_out_scores(models["fixed noise"], features, targets)
    n_observed = np.isfinite(targets).sum(1)
    best_mean = np.average(best_scores, weights=n_observed)
    worse_mean = np.average(worse_scores, weights=n_observed)
    assert list(table.index) == ["learnt noise", "fixed noise"]
    assert_allclose(table["log_predictive"], [best_mean, worse_mean])
    assert_allclose(table["difference"], [0, worse_mean - best_mean])
    assert_allclose(table["standard_error"], [0, stats.sem(best_scores - worse_scores)], rtol=0.05)


def test_cross_validation_treats_frames_like_lists_and_arrays():
    pd.testing.assert_frame_equal(
        sbmtl.cross_validate(MIXED_MODELS, pd.DataFrame(X), MIXED, folds=2),
        sbmtl.cross_validate(MIXED_MODELS, X.tolist(), MIXED.to_numpy(), folds=2),
    )


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((MIXED_MODELS["mixed"], X, MIXED), {}, "dict"),
        ((MIXED_MODELS, pd.DataFrame(X), MIXED[::-1]), {}, "another order"),
        ((MIXED_MODELS, X[1:], MIXED), {}, "59 rows"),
        ((MIXED_MODELS, X, MIXED), {"folds": 1}, "at least 2"),
        ((MIXED_MODELS, X, MIXED), {"method": {"mxed": "vi"}}, "models are 'mixed'"),
        ((MIXED_MODELS, X, MIXED), {"guide": "joint"}, "not an option of fit_ep"),
        (({"ARD": Model(priors.ARD())}, X, Y), {"method": "nuts"}, "model 'ARD'.*improper"),
    ],
)
def test_cross_validation_names_the_cause_of_a_mistake(arguments, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        sbmtl.cross_validate(*arguments, **options)


def test_each_model_can_have_its_own_method_and_options():
    models = dict.fromkeys(["first", "second"], Model(priors.Laplace(), noise="per_task"))
    table = sbmtl.cross_validate(models, X, Y, folds=2, method={"second": "vi"}, guide="joint")
    assert table["method"].to_dict() == {"first": "ep", "second": "vi"}
    alone = sbmtl.cross_validate(
        {"second": models["second"]}, X, Y, folds=2, method="vi", guide="joint"
    )
    assert table.loc["second", "log_predictive"] == alone.loc["second", "log_predictive"]
    assert table.loc["first", "log_predictive"] != alone.loc["second", "log_predictive"]


def test_a_model_that_ep_refuses_gets_the_next_method_that_can_fit_it(monkeypatch):
    for name in ("ep", "gibbs"):
        refusing = METHODS[name]._replace(refused_priors={"improper": "it is a test"})
        monkeypatch.setitem(METHODS, name, refusing)
    models = {"ARD": Model(priors.ARD()), "Laplace": Model(priors.Laplace())}
    table = sbmtl.cross_validate(models, X, Y, folds=2)
    assert table["method"].to_dict() == {"ARD": "vi", "Laplace": "ep"}
