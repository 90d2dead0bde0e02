"""The Gibbs sampler's credible sets and inclusion probabilities, and what method="auto" chooses.

SBMTL_DATA=DIR python benchmarks/selection.py [genotypes calibration size auto]

``genotypes`` reads the simulations and the peers' recorded results from ``peers``, beside DIR.
"""

import collections
import resource
import sys
import time
import warnings

import numpy as np
import problems
from isolation import mean_and_error
from tables import Table

import sbmtl
from sbmtl.datasets import simulate

EDGES = [0, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99, 1.01]


def fitted(X, Y, method="gibbs", labels=False, **options):
    make = sbmtl.SparseMultiTaskClassifier if labels else sbmtl.SparseMultiTaskRegressor
    return make(method=method, random_state=0, **options).fit(X, Y).posterior_


def tally(posterior, W):
    """W is features × tasks."""
    counts = collections.Counter(causal=W.any(1).sum(), converged=posterior.converged)
    for row in posterior.signals().itertuples():
        members = W[[posterior.feature_names.index(name) for name in row.features]]
        acts = members.any(0)[[posterior.task_names.index(name) for name in row.tasks]]
        counts.update(sets=1, true_sets=members.any(), found=members.any(1).sum())
        counts.update(calls=len(acts), wrong_calls=(~acts).sum())
    return counts


def genotypes():
    simulations, peers = problems.genotype_simulations()
    errors = peers.groupby(["problem", "method"])["error"].mean()
    susie = peers[peers["method"] == "mvSuSiE"].groupby("problem")
    headings = "Error ÷ best peer's", "Causal features found", "By mvSuSiE", "Seconds", "mvSuSiE's"
    of_all = "Error", "Converged", "True sets", "Causal features found", "Wrong tasks named"
    beside, ten_seeds = Table("sets-peers", "Effects", *headings), Table("sets", "Effects", *of_all)
    for name in simulations["NAMES"]:
        tallies, own, seconds = [], [], []
        for seed in range(problems.N_SEEDS):
            data = simulations["problem"](name, seed)
            fitted(data["X"], data["Y"], max_iter=4)  # compiles
            start = time.process_time()
            posterior = fitted(data["X"], data["Y"])
            seconds.append(time.process_time() - start)
            missed = posterior.predict(data["X_test"]) - data["signal"]
            own.append(np.mean(missed**2) / np.mean(data["signal"] ** 2))
            tallies.append(tally(posterior, data["W"]))
        recorded = susie.get_group(name)
        same = slice(len(recorded))  # the seeds that the peers were run on
        early, counts = (sum(part, collections.Counter()) for part in (tallies[same], tallies))
        shares = [("true_sets", "sets"), ("found", "causal"), ("wrong_calls", "calls")]
        beside.add(
            name,
            f"{np.mean(own[same]) / errors[name].min():.2f}",
            f"{early['found']} of {early['causal']}",
            int(recorded["found"].sum()),
            f"{np.mean(seconds[same]):.1f}",
            f"{recorded['cpu_seconds'].mean():.1f}",
        )
        ten_seeds.add(
            name,
            mean_and_error(own),
            counts["converged"],
            *(f"{counts[a]} of {counts[b]}" for a, b in shares),
        )


def draw_case(kind, seed):
    """X, Y, and the mask of the six features that matter. The background does not count."""
    rng, (n_rows, n_features, n_tasks) = np.random.default_rng(seed), (300, 300, 4)
    X = simulate(n_rows, n_features, 1, 0, feature_correlation=0.9, seed=seed).X
    if kind == "genotypes":
        with np.load(problems.data_path("mice_hs")) as file:
            start = rng.integers(10_000)
            X = file["X"][rng.permutation(1814)[:n_rows], start : start + n_features].astype(float)
    X = (X - X.mean(0)) / X.std(0)
    W = np.zeros((n_features, n_tasks))
    causal = rng.choice(n_features, 0 if kind == "pure noise" else 6, replace=False)
    W[causal] = 0.25 * (rng.normal(size=(len(causal), 1)) + rng.normal(size=(len(causal), n_tasks)))
    W[causal[:2]] *= np.eye(2, n_tasks)[: len(causal)]
    Y = X @ W + rng.normal(size=(n_rows, n_tasks))
    if kind.startswith("background"):
        share = float(kind.split()[1])
        Y += X @ rng.normal(size=W.shape) * np.sqrt(share / n_features)
    if kind == "missing targets":
        Y[(X[:, :n_tasks] > 0.3) & (rng.random(Y.shape) < 0.8)] = np.nan
    return X, Y > 0.5 if kind == "labels" else Y, W.any(1)


def calibration(repeats=20):
    kinds = (
        "sparse",
        "genotypes",
        "missing targets",
        "labels",
        "background 0.05",
        "background 0.2",
        "pure noise",
    )
    tables, by_kind = np.zeros((2, 3, len(EDGES) - 1)), {}
    table = Table(
        "fdr",
        "Data",
        "Converged",
        "Selected",
        "False",
        "False proportion",
        "Its mean over data sets",
    )
    for number, kind in enumerate(kinds):
        counts, bins = [], tables[int(kind.startswith("background"))]
        for seed in range(1000 * number, 1000 * number + repeats):
            X, Y, is_causal = draw_case(kind, seed)
            posterior = fitted(X, Y, labels=kind == "labels")
            chosen, pip = posterior.support(fdr=0.1), posterior.pip
            counts.append([posterior.converged, chosen.sum(), (chosen & ~is_causal).sum()])
            bins += [np.histogram(pip, EDGES, weights=w)[0] for w in (None, pip, 1.0 * is_causal)]
        by_kind[kind] = counts
    for kind, counts in (by_kind | {"all": np.vstack(list(by_kind.values()))}).items():
        converged, chosen, false = np.transpose(counts)
        shares = false.sum() / max(chosen.sum(), 1), np.mean(false / chosen.clip(1))
        table.add(
            kind,
            f"{converged.sum()} of {len(counts)}",
            chosen.sum(),
            false.sum(),
            *(f"{share:.3f}" for share in shares),
        )
    table = Table("pip", "Data", "`pip` from", *map(str, EDGES[:-1]), n_keys=2)
    for title, (counts, *sums) in zip(["No background", "Background"], tables, strict=True):
        table.add(title, "Features", *counts.astype(int))
        for name, values in zip(["Mean pip", "Proportion that matter"], sums, strict=True):
            table.add(title, name, *(f"{share:.3f}" for share in values / counts))


def size():
    """It runs first, as the peak is that of the process."""
    data, start = simulate(500, 5000, 20, 50, feature_correlation=0.7), time.time()
    posterior = fitted(data.X, data.Y)
    seconds, peak = time.time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    error = data.signal_error(posterior.predict(data.X_test))
    table = Table("gibbs-size", "Shape", "Seconds", "Peak GB", "Error", "Converged")
    table.add("500×5,000×20", f"{seconds:.0f}", f"{peak:.1f}", f"{error:.3f}", posterior.converged)


def auto():
    table = Table("auto", "Data", "Chosen", "Error ÷ EP's", "Worst split", "Why not Gibbs")
    for name in problems.REGRESSION + problems.MULTILABEL[:-1]:
        labels = name in problems.MULTILABEL
        score = problems.log_loss if labels else problems.scaled_error
        errors, chosen, reasons = [], [], set()
        for split in problems.real_splits(name):
            fits = [fitted(split.X, split.Y, "auto", labels, groups=split.groups)] * 2
            chosen.append(fits[0].method)
            if fits[0].method == "ep":
                reasons.add(fits[0].notices[-1].partition(": ")[2].split("but ")[-1])
            else:
                fits[1] = fitted(split.X, split.Y, "ep", labels, groups=split.groups)
            errors.append([score(split, fit.predict(split.X_test)) for fit in fits])
        ours, ep = np.transpose(errors)
        ratios = f"{ours.sum() / ep.sum():.3f}", f"{(ours / ep).max():.3f}"
        table.add(name, " ".join(chosen), *ratios, " ".join(sorted(reasons)))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (size, genotypes, calibration, auto)}
    warnings.simplefilter("ignore", UserWarning)
    for name in sys.argv[1:] or parts:
        parts[name]()
