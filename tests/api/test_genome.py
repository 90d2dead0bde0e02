"""A genome is fitted by VI with screening, from arrays or from PLINK files."""

import io
from typing import NamedTuple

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

# The first N samples are for training, and as many again are held out. Each has D variants.
N = 500
D = 3000
CAUSAL_VARIANTS = [150, 920, 1710, 2480]
NOISE_STD = 0.7


class Simulation(NamedTuple):
    X: np.ndarray  # the genotypes, (2N, D)
    age: np.ndarray
    genetic_values: np.ndarray  # the effects of the causal variants and of a background, (2N, 3)
    Y: np.ndarray  # the genetic values plus noise


@pytest.fixture(autouse=True)
def small_genomes_are_screened(monkeypatch, tmp_path):
    monkeypatch.setattr(choose_method, "MIN_WORK_FOR_SCREENING", 1e8)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def cohort():
    rng = np.random.default_rng(0)
    X = np.hstack(list(genotype_blocks(rng, 2 * N, D))).astype(float)
    standardised = (X - X.mean(0)) / X.std(0)
    age = rng.uniform(20, 80, 2 * N)
    causal_effects = standardised[:, CAUSAL_VARIANTS] @ rng.choice([-0.35, 0.35], (4, 3))
    background = standardised @ rng.normal(0, 0.008, (D, 3))
    genetic_values = causal_effects + background
    Y = genetic_values + rng.normal(0, NOISE_STD, genetic_values.shape)
    return Simulation(X, age, genetic_values, Y)


def assert_finds_the_causal_variants(posterior, prefix="x"):
    credible_sets = posterior.signals()["features"]
    causal_names = {f"{prefix}{variant}" for variant in CAUSAL_VARIANTS}
    assert all(causal_names & set(members) for members in credible_sets)
    assert len(credible_sets) >= len(CAUSAL_VARIANTS)


@pytest.mark.slow
def test_screening_is_announced_and_predicts_nearly_as_well_as_ep(cohort):
    X, _, genetic_values, Y = cohort
    screened = Regressor(method="auto").fit(X[:N], Y[:N]).posterior_
    ep = Regressor(method="ep").fit(X[:N], Y[:N]).posterior_
    assert any("VI with screening" in notice for notice in screened.notices)

    def squared_error(posterior):
        return np.mean((posterior.predict(X[N:]) - genetic_values[N:]) ** 2)

    assert squared_error(screened) < 1.1 * squared_error(ep)
    assert_finds_the_causal_variants(screened)
    lower, upper = screened.predict_interval(X[N:])
    assert 0.93 < np.mean((lower < Y[N:]) & (Y[N:] < upper)) < 0.97
    assert_allclose(screened.explained_variance()["noise"], NOISE_STD**2 / Y.var(0), atol=0.12)


def test_screening_takes_covariates_missing_targets_and_labels(cohort):
    Y = cohort.Y + (cohort.age[:, None] - 50) / 20
    Y = np.column_stack([Y[:, 0] > 0.5, Y[:, 1:]])
    Y[np.random.default_rng(1).random(Y.shape) < 0.2] = np.nan
    X = pd.DataFrame(cohort.X).add_prefix("x")
    age_column = 7
    X.insert(age_column, "age", cohort.age)
    options = {"covariates": ["age"], "likelihood": ["probit", "gaussian", "gaussian"]}
    screened = Regressor(method="auto", **options).fit(X[:N], Y[:N]).posterior_
    ep = Regressor(method="ep", **options).fit(X[:N], Y[:N]).posterior_

    assert_finds_the_causal_variants(screened)
    age_effects = screened.coef[:, age_column]
    age_stds = screened.coef_std[:, age_column]
    assert (np.abs(age_effects[1:] - 0.05) < 3 * age_stds[1:]).all()
    assert screened.log_predictive(X[N:], Y[N:]) > ep.log_predictive(X[N:], Y[N:]) - 0.02
    age_draws = screened.to_arviz(draws=100)["posterior"]["W"].sel(feature="age")
    assert (np.abs(age_draws.mean(("chain", "draw")) - age_effects) < age_stds).all()


def test_no_signal_comes_of_noise_or_a_background(cohort):
    X = cohort.X[:N]
    rng = np.random.default_rng(2)
    background = X @ rng.normal(0, 0.03, D)
    Y = np.column_stack([background, np.zeros(N)]) + rng.normal(size=(N, 2))
    assert Regressor().fit(X, Y).posterior_.signals().empty


def test_every_way_of_holding_the_rows_gives_one_fit(cohort):
    X = cohort.X[:N]
    Y = cohort.Y[:N]
    expected = Regressor().fit(X, Y).predict(X)
    np.save("X.npy", X.astype(np.int8))
    on_disk = np.load("X.npy", mmap_mode="r")
    on_dask = da.from_array(X, chunks=(200, 700))
    for rows in (on_disk, on_dask, sparse.csr_array(X)):
        assert_allclose(Regressor().fit(rows, Y).predict(X), expected, atol=1e-4)
    assert_allclose(Regressor(backend="jax").fit(X, Y).predict(X), expected, atol=0.02)

    counts = np.resize([0, 1, 2], N)
    weighted = Regressor().fit(X, Y, sample_weight=counts).predict(X)
    repeated = Regressor().fit(X.repeat(counts, 0), Y.repeat(counts, 0)).predict(X)
    assert np.std(weighted - repeated) < 0.05 * np.std(repeated)


@pytest.mark.parametrize("copies", [(0, 5), (5, 0), (3, 8)])
def test_copies_of_a_variant_share_its_credible_set_wherever_they_lie(cohort, copies):
    X = cohort.X[:N].copy()
    identical_variants = [*copies, CAUSAL_VARIANTS[0]]
    genotypes = np.random.default_rng(0).binomial(2, 0.3, N)
    X[:, identical_variants] = genotypes[:, None]
    y = 0.8 * genotypes + np.random.default_rng(1).normal(size=N)
    (members,) = Regressor().fit(X, y).posterior_.signals()["features"]
    assert set(members) == {f"x{variant}" for variant in identical_variants}


def test_bad_values_and_jobs_that_cannot_fit_are_refused(cohort, monkeypatch):
    X = cohort.X[:N].copy()
    Y = cohort.Y[:N]
    for value, message in [(np.nan, "'x2500'.*impute=True"), (np.inf, "'x2500'.*infinity")]:
        X[3, 2500] = value
        with pytest.raises(ValueError, match=message):
            Regressor().fit(X, Y)
    monkeypatch.setattr(memory, "_capacity", lambda: 10**7)
    with pytest.raises(MemoryError, match=r"500 rows, 3,000 features.* GB"):
        Regressor().fit(X, Y)


def write_bed(name, X, rows, columns=slice(None), **changed_properties):
    """Write some of the genotypes as PLINK files, with 1,000 variants to a chromosome."""
    variants = np.arange(X.shape[1])
    properties = {
        "sid": np.char.add("rs", variants.astype(str)),
        "chromosome": 1 + variants // 1000,
        "bp_position": 100 * (1 + variants % 1000),
        "allele_1": np.full(len(variants), "A"),
        "allele_2": np.full(len(variants), "G"),
        **changed_properties,
    }
    properties = {key: values[columns] for key, values in properties.items()}
    properties["iid"] = [f"p{row}" for row in rows]
    to_bed(name, X[rows][:, columns].copy(), properties)


def write_traits(name, cohort):
    """Write the targets and two covariates of all samples, in a shuffled order."""
    traits = pd.DataFrame(cohort.Y + cohort.age[:, None] / 50).add_prefix("y")
    traits = traits.assign(
        age=cohort.age,
        FID=0,
        IID=[f"p{row}" for row in range(2 * N)],
        site=np.resize(list("abc"), 2 * N),
    )
    traits.sample(frac=1, random_state=0).to_csv(name, sep="\t", index=False)


def command_output(capsys, *arguments):
    """Run a command, and give the table that it writes."""
    capsys.readouterr()
    assert main(arguments) == 0
    return pd.read_csv(io.StringIO(capsys.readouterr().out))


def record_fits(monkeypatch):
    """Give a list that collects the result of every later call to ``fit_dataset``."""
    fits = []
    fit_dataset = sbmtl.fit_dataset

    def fit_and_record(*arguments, **options):
        fits.append(fit_dataset(*arguments, **options))
        return fits[-1]

    monkeypatch.setattr(sbmtl, "fit_dataset", fit_and_record)
    return fits


@pytest.mark.parametrize(
    ("options", "are_screened"),
    [
        (["--report", "report.html"], [True, True]),
        (["--dask"], [True]),
        (["--method", "ep"], [False]),
    ],
)
def test_a_bed_gives_signals_and_predictions(cohort, capsys, monkeypatch, options, are_screened):
    """Without its held-out rows the genome is too small to screen, but the refit must be."""
    monkeypatch.setattr(choose_method, "MIN_WORK_FOR_SCREENING", N**2 * D)
    fits = record_fits(monkeypatch)
    X = np.where(np.random.default_rng(1).random(cohort.X.shape) < 0.01, np.nan, cohort.X)
    write_bed("cohort.bed", X, np.arange(N))
    write_traits("traits.tsv", cohort)
    traits = ["--targets-file", "traits.tsv"]
    command = ["fit", "cohort.bed", *traits, "--covariates", "age,site", "--out", "m.nc", *options]
    assert main(command) == 0
    assert ["with screening" in "\n".join(fit.notices) for fit in fits] == are_screened

    # The signals are placed on their chromosomes.
    model = sbmtl.load("m.nc")
    assert_finds_the_causal_variants(model, prefix="rs")
    assert model.to_arviz(draws=4)["posterior"].sizes["feature"] == len(model.feature_names)
    signals = command_output(capsys, "signals", "m.nc").sort_values(["chromosome", "position"])
    assert list(signals["chromosome"]) == [1, 1, 2, 3]
    assert_allclose(signals["position"], [15_100, 92_100, 71_100, 48_100], atol=3000)
    tick_labels = sbmtl.plots.plot_signals(model).get_xticklabels()
    assert [label.get_text() for label in tick_labels] == ["1", "2", "3"]
    plt.close("all")

    # New samples are predicted well.
    new_rows = np.arange(N, 2 * N)
    write_bed("new.bed", X, new_rows)
    predictions = command_output(capsys, "predict", "m.nc", "new.bed", *traits)
    assert list(predictions["IID"]) == [f"p{row}" for row in new_rows]
    errors = predictions["y0"] - cohort.genetic_values[N:, 0] - cohort.age[N:] / 50
    assert np.mean(errors**2) < 0.4 * cohort.genetic_values[:, 0].var()
    assert (command_output(capsys, "score", "m.nc", "new.bed", *traits)["rmse"] < 0.9).all()

    # In turn, the alleles are as they were, swapped, on the other strand, and both.
    recoding = np.arange(D) % 4
    write_bed(
        "recoded.bed",
        np.where(recoding % 2, 2 - X, X),
        new_rows,
        columns=slice(None, None, -1),
        allele_1=np.array(list("AGTC"))[recoding],
        allele_2=np.array(list("GACT"))[recoding],
    )
    from_recoded = command_output(capsys, "predict", "m.nc", "recoded.bed", *traits)
    assert_allclose(from_recoded.iloc[:, 1:], predictions.iloc[:, 1:], atol=1e-9)

    # A few absent variants get a notice. Many are an error, as are absent covariates.
    write_bed("fewer.bed", X, new_rows, columns=slice(100, None))
    assert main(["predict", "m.nc", "fewer.bed", *traits]) == 0
    assert "lacks 100 of the model's 3,000 variants" in capsys.readouterr().err
    write_bed("few.bed", X, new_rows, columns=slice(2000))
    assert main(["predict", "m.nc", "few.bed", *traits]) == 2
    assert "too many" in capsys.readouterr().err
    assert main(["predict", "m.nc", "new.bed"]) == 2
    assert "--targets-file" in capsys.readouterr().err


def test_a_fam_has_its_own_codes_and_ids(cohort):
    X = cohort.X[:6, :3].copy()
    properties = {
        "fid": list("aaabbb"),
        "iid": list("123123"),
        "sex": [1, 2, 0, 1, 2, 2],
        "pheno": ["2", "1", "0", "-9", "2", "1"],
        "sid": [".", "rs1", "."],
        "bp_position": [5, 6, 7],
    }
    to_bed("a.bed", X, properties)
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
    write_bed("a.bed", cohort.X[:, :10], np.arange(20))
    bim = tmp_path / "a.bim"
    lines = bim.read_text().splitlines(keepends=True)
    bim.write_text("".join(lines[1:]))
    with pytest.raises(ValueError, match="does not hold the 20 samples and 9 variants"):
        sbmtl.read_dataset("a.bed")
    bim.unlink()
    with pytest.raises(FileNotFoundError, match=r"needs a\.bim"):
        sbmtl.read_dataset("a.bed")
