"""PLINK files, and the screened ascent that a genome gets."""

import io

import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from bed_reader import to_bed
from genome import genotype_blocks
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import sbmtl
from sbmtl import SparseMultiTaskRegressor as Regressor
from sbmtl._cli.main import main
from sbmtl.inference import choose_method, memory

N, D, CAUSES = 500, 3000, [150, 920, 1710, 2480]


@pytest.fixture(autouse=True)
def small_genomes_are_screened(monkeypatch, tmp_path):
    monkeypatch.setattr(choose_method, "MIN_WORK_FOR_SCREENING", 1e8)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def cohort():
    """Twice N rows: genotypes, age, and the signal of four causes over a background."""
    rng = np.random.default_rng(0)
    X = np.hstack(list(genotype_blocks(rng, 2 * N, D))).astype(float)
    z, age = (X - X.mean(0)) / X.std(0), rng.uniform(20, 80, 2 * N)
    f = z[:, CAUSES] @ rng.choice([-0.35, 0.35], (4, 3)) + z @ rng.normal(0, 0.008, (D, 3))
    return X, age, f, f + rng.normal(0, 0.7, f.shape)


def assert_finds_the_causes(posterior, prefix="x", fewest=4):
    sets, causes = posterior.signals()["features"], {f"{prefix}{j}" for j in CAUSES}
    assert all(causes & set(own) for own in sets)
    assert len(sets) >= fewest


@pytest.mark.slow
def test_it_is_near_ep_and_says_what_it_is(cohort):
    X, _, f, Y = cohort
    wide, ep = (Regressor(method=name).fit(X[:N], Y[:N]).posterior_ for name in ("auto", "ep"))
    assert any("VI with screening" in notice for notice in wide.notices)
    errors = [np.mean((own.predict(X[N:]) - f[N:]) ** 2) for own in (wide, ep)]
    assert errors[0] < 1.1 * errors[1]
    assert_finds_the_causes(wide)
    lower, upper = wide.predict_interval(X[N:])
    assert 0.93 < np.mean((lower < Y[N:]) & (Y[N:] < upper)) < 0.97
    assert_allclose(wide.explained_variance()["noise"], 0.49 / Y.var(0), atol=0.12)


def test_covariates_missing_targets_and_labels(cohort):
    X, age, _, Y = cohort
    Y = Y + (age[:, None] - 50) / 20
    Y = np.column_stack([Y[:, 0] > 0.5, Y[:, 1:]])
    Y[np.random.default_rng(1).random(Y.shape) < 0.2] = np.nan
    frame = pd.DataFrame(X).add_prefix("x")
    frame.insert(7, "age", age)
    options = {"covariates": ["age"], "likelihood": ["probit", "gaussian", "gaussian"]}
    wide, ep = (
        Regressor(method=name, **options).fit(frame[:N], Y[:N]).posterior_
        for name in ("auto", "ep")
    )
    assert_finds_the_causes(wide)
    assert (np.abs(wide.coef[1:, 7] - 0.05) < 3 * wide.coef_std[1:, 7]).all()
    assert wide.log_predictive(frame[N:], Y[N:]) > ep.log_predictive(frame[N:], Y[N:]) - 0.02
    draws = wide.to_arviz(draws=100)["posterior"]["W"].sel(feature="age")
    assert (np.abs(draws.mean(("chain", "draw")) - wide.coef[:, 7]) < wide.coef_std[:, 7]).all()


def test_no_signal_comes_of_noise_or_a_background(cohort):
    X, rng = cohort[0][:N], np.random.default_rng(2)
    Y = np.column_stack([X @ rng.normal(0, 0.03, D), np.zeros(N)]) + rng.normal(size=(N, 2))
    assert Regressor().fit(X, Y).posterior_.signals().empty


def test_every_way_of_holding_the_rows_gives_one_fit(cohort):
    X, Y = cohort[0][:N], cohort[3][:N]
    expected = Regressor().fit(X, Y).predict(X)
    np.save("X.npy", X.astype(np.int8))
    on_disk, in_blocks = np.load("X.npy", mmap_mode="r"), da.from_array(X, chunks=(200, 700))
    for rows in (on_disk, in_blocks, sparse.csr_array(X)):
        assert_allclose(Regressor().fit(rows, Y).predict(X), expected, atol=1e-4)
    assert_allclose(Regressor(backend="jax").fit(X, Y).predict(X), expected, atol=0.02)
    counts = np.resize([0, 1, 2], N)
    weighted = Regressor().fit(X, Y, sample_weight=counts).predict(X)
    repeated = Regressor().fit(X.repeat(counts, 0), Y.repeat(counts, 0)).predict(X)
    assert np.std(weighted - repeated) < 0.05 * np.std(repeated)


@pytest.mark.parametrize("twins", [(0, 5), (5, 0), (3, 8)])
def test_a_twin_shares_its_set_wherever_it_lies(cohort, twins):
    X = cohort[0][:N].copy()
    X[:, twins[0]] = X[:, twins[1]] = X[:, CAUSES[0]] = np.random.default_rng(0).binomial(2, 0.3, N)
    y = 0.8 * X[:, twins[0]] + np.random.default_rng(1).normal(size=N)
    (members,) = Regressor().fit(X, y).posterior_.signals()["features"]
    assert set(members) == {f"x{j}" for j in (*twins, CAUSES[0])}


def test_bad_values_and_jobs_that_cannot_fit_are_refused(cohort, monkeypatch):
    X, Y = cohort[0][:N].copy(), cohort[3][:N]
    for value, message in [(np.nan, "'x2500'.*impute=True"), (np.inf, "'x2500'.*infinity")]:
        X[3, 2500] = value
        with pytest.raises(ValueError, match=message):
            Regressor().fit(X, Y)
    monkeypatch.setattr(memory, "_capacity", lambda: 10**7)
    with pytest.raises(MemoryError, match=r"500 rows, 3,000 features.* GB"):
        Regressor().fit(X, Y)


def write(name, X, rows, columns=slice(None), **changes):
    properties = {
        "sid": np.char.add("rs", np.arange(X.shape[1]).astype(str)),
        "chromosome": 1 + np.arange(X.shape[1]) // 1000,
        "bp_position": 100 * (1 + np.arange(X.shape[1]) % 1000),
        "allele_1": np.full(X.shape[1], "A"),
        "allele_2": np.full(X.shape[1], "G"),
    }
    properties = {key: values[columns] for key, values in (properties | changes).items()}
    to_bed(name, X[rows][:, columns].copy(), properties | {"iid": [f"p{i}" for i in rows]})


def output(capsys, *words):
    capsys.readouterr()
    assert main(words) == 0
    return pd.read_csv(io.StringIO(capsys.readouterr().out))


@pytest.mark.parametrize("options", [["--report", "report.html"], ["--dask"], ["--method", "ep"]])
def test_from_a_bed_to_signals_and_predictions(cohort, capsys, monkeypatch, options):
    """Without its held-out rows the genome is too small to screen, but the refit must be."""
    monkeypatch.setattr(choose_method, "MIN_WORK_FOR_SCREENING", N**2 * D)
    fits, fit_dataset = [], sbmtl.fit_dataset
    monkeypatch.setattr(
        sbmtl, "fit_dataset", lambda *args, **kw: fits.append(fit_dataset(*args, **kw)) or fits[-1]
    )
    X, age, f, Y = cohort
    X = np.where(np.random.default_rng(1).random(X.shape) < 0.01, np.nan, X)
    write("cohort.bed", X, np.arange(N))
    traits = pd.DataFrame(Y + age[:, None] / 50).add_prefix("y").assign(age=age, FID=0)
    traits = traits.assign(IID=[f"p{i}" for i in range(2 * N)], site=np.resize(list("abc"), 2 * N))
    traits.sample(frac=1, random_state=0).to_csv("traits.tsv", sep="\t", index=False)
    joined = "--targets-file", "traits.tsv"
    assert (
        main(["fit", "cohort.bed", *joined, "--covariates", "age,site", "--out", "m.nc", *options])
        == 0
    )
    were_screened = [any("with screening" in text for text in fit.notices) for fit in fits]
    assert (
        were_screened
        == {"--report": [True, True], "--dask": [True], "--method": [False]}[options[0]]
    )
    assert_finds_the_causes(model := sbmtl.load("m.nc"), "rs")
    assert model.to_arviz(draws=4)["posterior"].sizes["feature"] == len(model.feature_names)
    signals = output(capsys, "signals", "m.nc").sort_values(["chromosome", "position"])
    assert list(signals["chromosome"]) == [1, 1, 2, 3]
    assert_allclose(signals["position"], [15_100, 92_100, 71_100, 48_100], atol=3000)
    assert [t.get_text() for t in sbmtl.plots.plot_signals(model).get_xticklabels()] == list("123")
    plt.close("all")

    new = np.arange(N, 2 * N)
    write("new.bed", X, new)
    plain = output(capsys, "predict", "m.nc", "new.bed", *joined)
    assert list(plain["IID"]) == [f"p{i}" for i in new]
    assert np.mean((plain["y0"] - f[N:, 0] - age[N:] / 50) ** 2) < 0.4 * f[:, 0].var()
    assert (output(capsys, "score", "m.nc", "new.bed", *joined)["rmse"] < 0.9).all()

    kind = np.arange(D) % 4  # as they were, swapped, on the other strand, and both
    alleles = {"allele_1": np.array(list("AGTC"))[kind], "allele_2": np.array(list("GACT"))[kind]}
    write("other.bed", np.where(kind % 2, 2 - X, X), new, slice(None, None, -1), **alleles)
    other = output(capsys, "predict", "m.nc", "other.bed", *joined)
    assert_allclose(other.iloc[:, 1:], plain.iloc[:, 1:], atol=1e-9)

    write("fewer.bed", X, new, slice(100, None))
    assert main(["predict", "m.nc", "fewer.bed", *joined]) == 0
    assert "lacks 100 of the model's 3,000 variants" in capsys.readouterr().err
    write("few.bed", X, new, slice(2000))
    for words, message in [(["few.bed", *joined], "too many"), (["new.bed"], "--targets-file")]:
        assert main(["predict", "m.nc", *words]) == 2
        assert message in capsys.readouterr().err


def test_a_fam_has_its_own_codes_and_ids(cohort):
    X = cohort[0][:6, :3].copy()
    people = {"fid": list("aaabbb"), "iid": list("123123"), "sex": [1, 2, 0, 1, 2, 2]}
    variants = {"sid": [".", "rs1", "."], "bp_position": [5, 6, 7]}
    to_bed("a.bed", X, people | variants | {"pheno": ["2", "1", "0", "-9", "2", "1"]})
    dataset = sbmtl.read_dataset("a.bed", covariates="SEX")
    assert list(dataset.Y["PHENOTYPE"].cat.codes) == [1, 0, -1, -1, 1, 0]
    assert dataset.X.columns == ["0:5:A1:A2", "rs1", "0:7:A1:A2", "SEX"]
    assert dataset.X["SEX"].isna().sum() == 1
    model = sbmtl.fit_dataset(sbmtl.read_dataset("a.bed"))
    assert_allclose(model.predict(sbmtl.read_features("a.bed", model).X), model.predict(X))
    pd.DataFrame({"FID": list("ba"), "IID": [1, 2], "y": [0.5, 1.5]}).to_csv("y.csv", index=False)
    joined = sbmtl.read_dataset("a.bed", targets_file="y.csv", continuous="y")
    assert_array_equal(joined.X.to_pandas(), X[[1, 3]])
    assert joined.Y["y"].to_dict() == {"a_2": 1.5, "b_1": 0.5}


def test_files_that_do_not_belong_together_are_named(cohort, tmp_path):
    write("a.bed", cohort[0][:, :10], np.arange(20))
    lines = (tmp_path / "a.bim").read_text().splitlines(keepends=True)
    (tmp_path / "a.bim").write_text("".join(lines[1:]))
    with pytest.raises(ValueError, match="does not hold the 20 samples and 9 variants"):
        sbmtl.read_dataset("a.bed")
    (tmp_path / "a.bim").unlink()
    with pytest.raises(FileNotFoundError, match=r"needs a\.bim"):
        sbmtl.read_dataset("a.bed")
