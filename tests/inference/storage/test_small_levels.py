"""The names and effects of levels with few rows, such as patients, stay out of a default file."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from storage_helpers import assert_same_predictions, reloaded, saved

import sbmtl

N_PATIENTS = 30


def clinic(n_visits=4):
    """Simulate the visits of patients to two large sites, and of one patient to a small site.

    The names in capitals are those of the levels that are small by default.
    """
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(N_PATIENTS), n_visits)
    site = np.where(patient == 0, 2, patient % 2)
    X = pd.DataFrame(rng.normal(size=(len(patient), 3))).add_prefix("x")
    patient_effects = 3 * rng.normal(size=N_PATIENTS)
    y = X["x0"] + patient_effects[patient] + site + rng.normal(size=len(X))
    X["patient"] = [f"PATIENT{number}" for number in patient]
    X["site"] = np.array(["north", "south", "HAMLET"])[site]
    return X, y


def fit_clinic(X, y, random_effects="patient", sample_weight=None):
    regressor = sbmtl.SparseMultiTaskRegressor(random_effects=random_effects)
    return regressor.fit(X, y, sample_weight=sample_weight).posterior_


@pytest.mark.parametrize("options", [{}, {"means_only": True}], ids=["default", "means only"])
@pytest.mark.parametrize("random_effects", [None, "patient"], ids=["category", "random effect"])
def test_a_small_level_is_not_saved_and_both_steps_say_so(random_effects, options, tmp_path):
    X, y = clinic()
    posterior = fit_clinic(X, y, random_effects)
    with pytest.warns(UserWarning, match="levels of 'patient', 'site'.*row_level=True"):
        path = saved(posterior, tmp_path, **options)
    contents = path.read_bytes()
    assert b"north" in contents
    assert b"PATIENT" not in contents
    assert b"HAMLET" not in contents

    loaded = sbmtl.load(path)
    differing_only_in_patient = X.assign(x0=0.0, x1=0.0, x2=0.0, site="north")
    with pytest.warns(UserWarning, match="saved without the levels of 'patient'"):
        assert np.ptp(loaded.predict(differing_only_in_patient)) < 1e-9
    assert np.ptp(posterior.predict(differing_only_in_patient)) > 5
    if random_effects is None:
        # The indicators of the category stay, but none keeps its own effect.
        is_patient = np.char.startswith(loaded.feature_names, "patient=")
        assert np.ptp(loaded.coef[0, is_patient]) < 1e-9

    assert_same_predictions(reloaded(posterior, tmp_path, row_level=True), posterior, X)


def test_large_levels_are_saved_and_predicted_as_before(tmp_path):
    X, y = clinic(n_visits=20)
    posterior = fit_clinic(X, y)
    assert_allclose(reloaded(posterior, tmp_path).predict(X), posterior.predict(X), atol=1e-9)


def test_a_heavy_weight_does_not_make_one_row_a_large_level(tmp_path):
    X, y = clinic()
    weights = np.where(X["site"] == "HAMLET", 50.0, 1.0)
    with pytest.warns(UserWarning, match="few rows"):
        path = saved(fit_clinic(X, y, sample_weight=weights), tmp_path)
    assert b"HAMLET" not in path.read_bytes()


def test_saving_a_loaded_model_again_changes_nothing(tmp_path):
    X, y = clinic()
    posterior = fit_clinic(X, y)
    with pytest.warns(UserWarning, match="few rows"):
        saved_once = reloaded(posterior, tmp_path)
    saved_twice = reloaded(saved_once, tmp_path)
    assert saved_twice.notices == saved_once.notices
    new_patients_at_large_sites = X[10:].drop(columns="patient")
    assert_same_predictions(saved_twice, saved_once, new_patients_at_large_sites)


def test_a_random_slope_on_a_small_level_shows_neither_its_name_nor_who_has_it(tmp_path):
    X, y = clinic(n_visits=20)
    X["site"] = np.resize(["north", "south", "east"], len(X))
    X.loc[100, "site"] = "HAMLET"
    y[100] += 8
    posterior = fit_clinic(X, y, sbmtl.RandomEffect("patient", slopes="site"))
    with pytest.warns(UserWarning, match="few rows"):
        path = saved(posterior, tmp_path)
    assert b"HAMLET" not in path.read_bytes()
    loaded = sbmtl.load(path)
    by_patient = loaded.effect("patient:site=(not saved 1)")
    assert by_patient[["effect", "upper"]].nunique().max() == 1
    with pytest.raises(ValueError, match=r"Name one of .*'patient:site=east'"):
        loaded.effect("patient:site")
