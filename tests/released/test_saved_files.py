"""Every file that a release wrote still opens, and gives the results that it gave then."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from recording import FIXTURES, all_results, fixture_path, read_recording

import sbmtl
from sbmtl._cli.main import main
from sbmtl.inference.numerics.grid import bin_edges
from sbmtl.inference.posterior.groups import GroupFactors
from sbmtl.inference.posterior.scales import GridScales, SparseScales
from sbmtl.inference.posterior.weights import IndependentWeights
from sbmtl.inference.public import fit_of

FORMAT_1_NAMES = [
    "wide",
    "means_only",
    "correlated",
    "grouped_vi",
    "own_prior",
    "correlated_nuts",
    "means_only_nuts",
    "offsets_only",
]
FORMAT_2_NAMES = [
    "ep",
    "means_only",
    "vi",
    "gibbs",
    "nuts",
    "transfer",
    "wide",
    "signals",
    "known_groups",
]
# Format 3 has the fixtures of format 2, and each of these both by default and at row level.
NAMES_NEW_IN_FORMAT_3 = [
    "groups_guide",
    "gibbs_background",
    "annotations",
    "by_group_network",
    "coupled",
    "shared_counts",
    "smooth",
    "subjects",
    "many_subjects",
    "screened",
]
VERSIONS_AND_NAMES = [
    *((1, name) for name in FORMAT_1_NAMES),
    *((2, name) for name in FORMAT_2_NAMES),
    *((3, name) for name in FORMAT_2_NAMES),
    *((3, name) for name in NAMES_NEW_IN_FORMAT_3),
    *((3, f"{name}_row_level") for name in NAMES_NEW_IN_FORMAT_3),
]


def with_signals_in_any_order(results):
    """Sort the table of signals without their numbers, and renumber them in the summary."""
    results = dict(results)
    if "signals" in results:
        lines = str(results["signals"]).splitlines()
        results["signals"] = np.array(sorted(line.split(",", 1)[1] for line in lines))
    if "summary's signal" in results:
        numbers = results["summary's signal"]
        in_order_of_features, _ = pd.factorize(numbers)
        results["summary's signal"] = np.where(numbers < 0, -1, in_order_of_features)
    return results


def with_draws_as_released(posterior, actual, expected):
    """Undo what has changed since the release in how random draws are made from a file.

    W was not tied to its scales in a default file, and γ was not drawn below the grid. The guide
    "groups" used its random numbers in another order, so its draws can only be like the old ones.
    """
    fit = fit_of(posterior)
    actual = dict(actual)
    drawn = [key for key in expected if key.startswith("draws of ")]
    if drawn and isinstance(fit.weights, IndependentWeights):
        weights = fit.weights.draw(np.random.default_rng(0), 8)[:, :2]
        actual["draws of W"], actual["draws of mu"] = fit.preprocessing.user_weights(weights)
    if isinstance(fit.scales, GridScales | SparseScales):
        unit = fit.scales.task_variance if isinstance(fit.scales, GridScales) else 1
        is_below = unit / expected["draws of gamma"] < np.exp(bin_edges(fit.scales.variances)[0])
        for key in {"draws of gamma", "draws of log_gamma", "draws of scale"} & set(drawn):
            actual[key] = np.where(is_below, expected[key], actual[key])
    if isinstance(fit.scales, GroupFactors):
        draws = posterior.to_arviz()["posterior"]
        for key in drawn:
            values = draws[key.removeprefix("draws of ")].values
            low, high = np.quantile(values, [0.005, 0.995], axis=(0, 1))
            assert np.mean((low <= expected[key]) & (expected[key] <= high)) > 0.9, key
            actual[key] = expected[key]
    return actual


@pytest.mark.parametrize(("version", "name"), VERSIONS_AND_NAMES)
def test_a_file_gives_its_recorded_results(version, name):
    X, expected = read_recording(version, name)
    posterior = sbmtl.load(fixture_path(version, name))
    actual = with_draws_as_released(posterior, all_results(posterior, X), expected)
    if name == "signals":
        # This file's credible sets are found from its draws, and some of them tie.
        actual = with_signals_in_any_order(actual)
        expected = with_signals_in_any_order(expected)
    for key, values in expected.items():
        is_text = values.dtype.kind == "U"
        if is_text:
            assert_array_equal(actual[key], values, err_msg=key)
        else:
            assert_allclose(actual[key], values, rtol=1e-9, atol=1e-12, err_msg=key)


@pytest.mark.parametrize("method", ["vi", "ep", "nuts"])
def test_a_file_of_format_1_predicts_from_named_columns(method):
    posterior = sbmtl.load(fixture_path(1, method))
    # The table has the features, and then each method's means and standard deviations.
    table = pd.read_csv(FIXTURES / "format1.csv")
    expected = table.filter(regex=f"^{method}_")
    mean, std = posterior.predict(table, return_std=True)
    n_tasks = mean.shape[1]
    assert_allclose(mean, expected.iloc[:, :n_tasks], rtol=1e-9)
    assert_allclose(std, expected.iloc[:, n_tasks:], rtol=1e-9)
    assert posterior.to_arviz()["posterior"]["W"].shape[2:] == posterior.coef.shape


@pytest.mark.parametrize("command", ["predict", "summary"])
@pytest.mark.parametrize(
    ("version", "table"), [(1, "study.csv"), (2, "study_de.csv"), (3, "study_de.csv")]
)
def test_a_file_from_the_command_line_gives_its_recorded_output(
    command, version, table, tmp_path, monkeypatch
):
    monkeypatch.chdir(FIXTURES)
    stem = f"format{version}_command_line"
    inputs = [f"{stem}.nc", table] if command == "predict" else [f"{stem}.nc"]
    output = tmp_path / "output"
    assert main([command, *inputs, "--out", str(output)]) == 0
    expected = pd.read_csv(f"{stem}_{command}.csv")
    pd.testing.assert_frame_equal(pd.read_csv(output), expected, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The levels of .* few rows")
@pytest.mark.parametrize(("version", "name"), VERSIONS_AND_NAMES)
def test_a_file_that_is_saved_again_loses_nothing(version, name, tmp_path):
    old = sbmtl.load(fixture_path(version, name))
    X, _ = read_recording(version, name)
    path = tmp_path / "model.nc"

    old.save(path, row_level=True)
    new = sbmtl.load(path)
    assert new.model == old.model
    assert new.notices == old.notices
    assert_array_equal(new.predict(X, return_std=True), old.predict(X, return_std=True))
    pd.testing.assert_frame_equal(new.summary("weight"), old.summary("weight"))

    old.save(path)
    assert_array_equal(sbmtl.load(path).coef_std, old.coef_std)
