"""Curves, random effects, and the check of the residuals.

SBMTL_DATA=DIR uv run --with lightgbm python benchmarks/terms.py [trees linear subjects many check]
"""

import resource
import sys
import time
import warnings

import numpy as np
import pandas as pd
import peers
import problems
from scipy.stats import gmean
from tables import Table

from sbmtl import SparseMultiTaskRegressor
from sbmtl.datasets import simulate
from sbmtl.inference import pipeline


def fitted(X, Y, **options):
    return SparseMultiTaskRegressor(**options).fit(X, Y)


def trees():
    """Trees are left out of the sets with 500 features or more, and keep their saved errors."""
    columns = "Linear", "smooth=True", "Extra trees", "LightGBM"
    table, narrow = Table("smooth", "Data", *columns, "smooth ÷ linear"), []
    for name in problems.REGRESSION:
        errors, saved = [], [float(cell) for cell in table.rows().get((name,), ())[3:5] if cell]
        for split in problems.real_splits(name):
            models = (fitted(*split[:2], groups=split.groups, smooth=s) for s in (False, True))
            guesses = [model.predict(split.X_test) for model in models]
            if split.X.shape[1] < 500 and not saved:
                guesses += [peer(*split[:3])[0] for peer in (peers.extra_trees, peers.lightgbm)]
            errors.append([problems.scaled_error(split, guess) for guess in guesses] + saved)
        errors = np.mean(errors, 0)
        narrow += [errors] * (len(errors) == 4)
        cells = [f"{error:.4f}" for error in errors] + [""] * (4 - len(errors))
        table.add(name, *cells, f"{errors[1] / errors[0]:.2f}")
    means = gmean(narrow)
    cells = *(f"{mean:.4f}" for mean in means), f"{means[1] / means[0]:.2f}"
    table.add("Geometric mean, under 500", *cells)


def linear():
    table = Table("smooth-linear", "Shape", "Error ÷ linear fit's", "Called curved", "Seconds")
    for shape in [(60, 10, 3, 3), (200, 30, 4, 5), (100, 500, 5, 10), (2000, 20, 7, 8)]:
        errors, curved, seconds = [], 0, []
        for seed in range(10):
            data, start = simulate(*shape, seed=seed), time.perf_counter()
            models = [fitted(data.X, data.Y, smooth=True)]
            seconds.append(time.perf_counter() - start)
            models.append(fitted(data.X, data.Y))
            errors.append([data.signal_error(model.predict(data.X_test)) for model in models])
            curved += models[0].summary()["curved"].sum()
        ratio, name = np.divide(*np.sum(errors, 0)), "×".join(map(str, shape[:3]))
        table.add(name, f"{ratio:.2f}", f"{curved} of {10 * shape[1]}", f"{np.median(seconds):.1f}")


def visits(seed, n_subjects, spread=((1, 0, 0), (0, 1, 0), (0, 0, 1)), rows=(2, 9)):
    """Twenty features of the subject and four of the visit, of which one each has an effect."""
    rng = np.random.default_rng(seed)
    subject = np.repeat(np.arange(n_subjects), rng.integers(*rows, n_subjects))
    X = np.hstack([rng.normal(size=(n_subjects, 20))[subject], rng.normal(size=(len(subject), 4))])
    W = np.zeros((3, 24))
    W[:, 0], W[:, 20] = [0.6, -0.6, 0.6], [0.3, 0.3, -0.3]
    f = X @ W.T + (rng.normal(size=(n_subjects, 3)) @ np.array(spread))[subject]
    return pd.DataFrame(X).add_prefix("x").assign(subject=subject), f, W, rng


def subjects():
    columns = "Subjects' effects", "Likelihood", "Coverage", "False", "Without the term"
    table = Table("random-effects", *columns, n_keys=2)
    spreads = {
        "alike": np.eye(3),
        "unequal": np.diag([0.2, 0.7, 2]),
        "shared by the tasks": 1 / 3**0.5 + 0.2 * np.eye(3),
    }
    cases = [(name, "gaussian") for name in spreads] + [("alike", "probit"), ("alike", "poisson")]
    for name, likelihood in cases:
        covered, false = [], np.zeros(2, int)
        for seed in range(100, 300):
            X, f, W, rng = visits(seed, 100, spreads[name])
            Y = rng.poisson(np.exp(f)) if likelihood == "poisson" else f + rng.normal(size=f.shape)
            Y = Y > 0 if likelihood == "probit" else Y
            model = fitted(X, Y, likelihood=likelihood, random_effects="subject")
            own = model.summary("weight").query("feature == 'x0'")
            covered.append((own["lower"] < W[:, 0]) & (W[:, 0] < own["upper"]))
            without = fitted(X.drop(columns="subject"), Y, likelihood=likelihood)
            false += [own.support_[~W.any(0)].sum() for own in (model, without)]
        table.add(name, likelihood, f"{np.mean(covered):.1%}", *map(str, false))


def many():
    """Run it by itself, as the peak memory is that of the process."""
    X, f, _, rng = visits(0, 10_000, rows=(5, 6))
    start = time.perf_counter()
    fitted(X, f + rng.normal(size=f.shape), random_effects="subject")
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    table = Table("many-subjects", "Shape", "Subjects", "Seconds", "Peak GB")
    table.add("50,000×24×3", "10,000", f"{seconds:.0f}", f"{peak / 1e6:.2f}")


def check():
    """On data that the model fits."""
    original, spent = pipeline.check_residuals, []

    def timed(*arguments):
        start = time.perf_counter()
        notices = original(*arguments)
        spent.append((time.perf_counter() - start, bool(notices)))
        return notices

    pipeline.check_residuals = timed
    table = Table("residual-check", "Data", "False alarms", "Time added")
    cases = [((60, 20, 3, 3), 200), ((300, 10, 1, 3), 200), ((100, 500, 5, 10), 100)]
    cases += [((5000, 100, 10, 10), 40), ((500, 5000, 20, 20), 5)]
    for (shape, n_seeds), labels in [*((c, False) for c in cases), (((300, 30, 5, 5), 100), True)]:
        spent.clear()
        total = 0
        for seed in range(n_seeds):
            data = simulate(*shape, seed=seed, labels=labels, noise_correlation=0.5 * (seed % 2))
            start = time.perf_counter()
            fitted(data.X, data.Y, likelihood="probit" if labels else "gaussian")
            total += time.perf_counter() - start
        seconds, alarms = np.sum(spent, 0)
        name = "×".join(f"{size:,}" for size in shape[:3]) + " labels" * labels
        table.add(name, f"{alarms:.0f} of {n_seeds}", f"{seconds / (total - seconds):.0%}")
    pipeline.check_residuals = original


if __name__ == "__main__":
    parts = {part.__name__: part for part in (many, trees, linear, subjects, check)}
    warnings.simplefilter("ignore", UserWarning)
    for name in sys.argv[1:] or parts:
        parts[name]()
