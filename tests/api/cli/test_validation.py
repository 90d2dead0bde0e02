"""The command cv scores each kind of target as scikit-learn would, on rows that were held out."""

import numpy as np
import pandas as pd
import pytest
from cli_helpers import MIXED_TARGETS, printed_error, printed_table
from helpers import small_problem
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import GroupKFold, cross_val_predict

import sbmtl


def test_the_scores_are_those_of_scikit_learns_cross_validation(write_study, capsys):
    X, Y, _ = small_problem(90, noise=2)
    targets = pd.DataFrame({"level": Y[:, 0], "ill": (Y[:, 1] > 0).astype(int)})
    write_study(pd.DataFrame(X).add_prefix("x").join(targets))
    scores = printed_table("cv study.csv --targets level,ill --folds 3", capsys, index_col="task")

    predicted = cross_val_predict(
        sbmtl.SparseMultiTaskRegressor(likelihood=["gaussian", "probit"]),
        X,
        targets,
        cv=GroupKFold(3, shuffle=True, random_state=0),
        groups=np.arange(len(X)),
    )
    assert list(scores["measure"]) == ["rmse", "log_loss"]
    expected = [
        root_mean_squared_error(targets["level"], predicted[:, 0]),
        log_loss(targets["ill"], predicted[:, 1]),
    ]
    assert_allclose(scores["score"], expected, rtol=0.01)
    assert_allclose(scores.loc["ill", "auc"], roc_auc_score(targets["ill"], predicted[:, 1]), 0.01)
    assert_allclose(scores["baseline"], [targets["level"].std(), np.log(2)], rtol=0.05)


@pytest.mark.usefixtures("mixed_study")
def test_counts_levels_and_classes_get_a_log_loss_that_beats_the_baseline(capsys):
    scores = printed_table(f"cv study.csv {MIXED_TARGETS} --folds 2", capsys, index_col="task")
    assert list(scores.index) == ["visits", "lead", "grade", "colour"]
    assert set(scores["measure"]) == {"log_loss"}
    assert (scores["score"] + 2 * scores["standard_error"] < scores["baseline"]).all()
    assert_allclose(scores.loc["colour", "baseline"], np.log(3), rtol=0.05)


def test_a_subjects_visits_are_held_out_together(write_study, capsys):
    rng = np.random.default_rng(0)
    subjects = np.arange(20).repeat(5)
    y = 5 * rng.normal(size=20)[subjects] + rng.normal(size=100)
    write_study(pd.DataFrame({"subject": subjects, "x": rng.normal(size=100), "y": y}))
    command = "cv study.csv --targets y --random-effects subject"
    assert printed_table(f"{command} --folds 2", capsys)["score"].item() > 0.9 * y.std()
    assert "from 2 to the 20 levels" in printed_error(f"{command} --folds 21", capsys)
