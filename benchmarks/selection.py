"""Credible sets, inclusion probabilities and explained variance, by default and by the sampler.

SBMTL_DATA=DIR python benchmarks/selection.py [size genotypes likelihoods calibration heritability]
    [--methods auto gibbs]

``genotypes`` reads the simulations and the peers' recorded results from ``peers``, beside DIR.
"""

import argparse
import collections
import itertools
import resource
import time
import warnings

import numpy as np
import problems
from isolation import mean_and_error
from scipy.stats import zscore
from tables import Table

import sbmtl
from sbmtl.datasets import simulate

EDGES = [0, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99, 1.01]
TITLES = {"auto": "default", "gibbs": "sampler"}


def fitted(X, Y, method, labels=False, **options):
    make = sbmtl.SparseMultiTaskClassifier if labels else sbmtl.SparseMultiTaskRegressor
    return make(method=method, random_state=0, **options).fit(X, Y).posterior_


def tally(posterior, W):
    """W is features × tasks."""
    counts = collections.Counter(causal=W.any(1).sum(), converged=posterior.converged)
    counts.update(
        selected=posterior.support().sum(), true_selected=W[posterior.support()].any(1).sum()
    )
    in_any = np.zeros(len(W), bool)
    for row in posterior.signals().itertuples():
        places = [posterior.feature_names.index(name) for name in row.features]
        members, in_any[places] = W[places], True
        acts = members.any(0)[[posterior.task_names.index(name) for name in row.tasks]]
        counts.update(sets=1, true_sets=members.any())
        counts.update(calls=len(acts), wrong_calls=(~acts).sum())
    counts.update(found=W[in_any].any(1).sum())
    return counts


SHARES = {
    "True selections": ("true_selected", "selected"),
    "True sets": ("true_sets", "sets"),
    "Causal features found": ("found", "causal"),
    "Wrong tasks named": ("wrong_calls", "calls"),
}


def shares(counts):
    return [f"{counts[part]} of {counts[whole]}" for part, whole in SHARES.values()]


def genotypes(method):
    simulations, peers = problems.genotype_simulations()
    errors = peers.groupby(["problem", "method"])["error"].mean()
    susie = peers[peers["method"] == "mvSuSiE"].groupby("problem")
    headings = "Error ÷ best peer's", "Causal features found", "By mvSuSiE", "Seconds", "mvSuSiE's"
    beside = Table("sets-peers", "Fit", "Effects", *headings, n_keys=2)
    ten_seeds = Table("sets", "Fit", "Effects", "Error", "Converged", *SHARES, n_keys=2)
    for name in simulations["NAMES"]:
        tallies, own, seconds = [], [], []
        for seed in range(problems.N_SEEDS):
            data = simulations["problem"](name, seed)
            start = time.process_time()
            posterior = fitted(data["X"], data["Y"], method)
            seconds.append(time.process_time() - start)
            missed = posterior.predict(data["X_test"]) - data["signal"]
            own.append(np.mean(missed**2) / np.mean(data["signal"] ** 2))
            tallies.append(tally(posterior, data["W"]))
        recorded = susie.get_group(name)
        same = slice(len(recorded))  # the seeds that the peers were run on
        early, counts = (sum(part, collections.Counter()) for part in (tallies[same], tallies))
        beside.add(
            TITLES[method],
            name,
            f"{np.mean(own[same]) / errors[name].min():.2f}",
            f"{early['found']} of {early['causal']}",
            int(recorded["found"].sum()),
            f"{np.mean(seconds[same]):.1f}",
            f"{recorded['cpu_seconds'].mean():.1f}",
        )
        ten_seeds.add(
            TITLES[method], name, mean_and_error(own), counts["converged"], *shares(counts)
        )


def likelihoods(method):
    """The same simulations, with the targets cut at zero, or as the log rates of counts."""
    simulations, table = (
        problems.genotype_simulations()[0],
        Table("sets-likelihoods", "Targets", *SHARES),
    )
    for kind in ("probit", "poisson", "negative_binomial") if method == "auto" else ():
        counts = collections.Counter()
        for name, seed in itertools.product(simulations["NAMES"], range(4)):
            data, rng = simulations["problem"](name, seed), np.random.default_rng(seed)
            latent = data["X"] @ data["W"] if kind == "poisson" else np.nan_to_num(data["Y"])
            Y = latent > 0 if kind == "probit" else rng.poisson(np.exp(0.5 + latent))
            Y = np.where(np.isnan(data["Y"]), np.nan, Y)
            counts.update(tally(fitted(data["X"], Y, method, likelihood=kind), data["W"]))
        table.add(kind, *shares(counts))


def heritability(method):
    """Four traits on every fifth marker of 1,000 mice, from five causes and a background."""
    table = Table(
        "heritability",
        "Fit",
        "Causes, background",
        "Selected",
        "Background",
        "Mean error of their sum",
        n_keys=2,
    )
    with np.load(problems.data_path("mice_hs")) as file:
        genotypes = file["X"][:, ::5].astype(float)
    for of_causes, of_background in [(0.3, 0), (0.15, 0.3), (0.05, 0.1), (0, 0.5)]:
        found, errors = [], []
        for rng in map(np.random.default_rng, range(3 if method == "auto" else 1)):
            Z = zscore(X := rng.permutation(genotypes)[:1000])
            genetic = of_causes**0.5 * zscore(rng.choice(Z, 5, axis=1) @ rng.normal(size=(5, 4)))
            genetic += of_background**0.5 * zscore(Z @ rng.normal(size=(Z.shape[1], 4)))
            Y = genetic + (1 - of_causes - of_background) ** 0.5 * rng.normal(size=genetic.shape)
            found.append(fitted(X, Y, method).explained_variance()[["selected", "background"]])
            errors.append(found[-1].sum(axis=1) - genetic.var(0) / Y.var(0))
        means = *np.mean(found, (0, 1)), np.abs(errors).mean()
        table.add(
            TITLES[method], f"{of_causes}, {of_background}", *(f"{mean:.3f}" for mean in means)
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


def calibration(method, repeats=20):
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
        "fdr", "Fit", "Data", "Converged", "Selected", "False", "False proportion", n_keys=2
    )
    for number, kind in enumerate(kinds):
        counts, bins = [], tables[int(kind.startswith("background"))]
        for seed in range(1000 * number, 1000 * number + repeats):
            X, Y, is_causal = draw_case(kind, seed)
            posterior = fitted(X, Y, method, labels=kind == "labels")
            chosen, pip = posterior.support(fdr=0.1), posterior.pip
            counts.append([posterior.converged, chosen.sum(), (chosen & ~is_causal).sum()])
            bins += [np.histogram(pip, EDGES, weights=w)[0] for w in (None, pip, 1.0 * is_causal)]
        by_kind[kind] = counts
    for kind, counts in (by_kind | {"all": np.vstack(list(by_kind.values()))}).items():
        converged, chosen, false = np.transpose(counts)
        proportion = f"{false.sum() / max(chosen.sum(), 1):.3f}"
        table.add(
            TITLES[method],
            kind,
            f"{converged.sum()} of {len(counts)}",
            chosen.sum(),
            false.sum(),
            proportion,
        )
    table = Table("pip", "Fit", "Data", "`pip` from", *map(str, EDGES[:-1]), n_keys=3)
    for title, (counts, *sums) in zip(["No background", "Background"], tables, strict=True):
        table.add(TITLES[method], title, "Features", *counts.astype(int))
        for name, values in zip(["Mean pip", "Proportion that matter"], sums, strict=True):
            table.add(TITLES[method], title, name, *(f"{share:.3f}" for share in values / counts))


def size(method):
    """Of the sampler. It runs first, as the peak is that of the process."""
    if method != "gibbs":
        return
    data, start = simulate(500, 5000, 20, 50, feature_correlation=0.7), time.time()
    posterior = fitted(data.X, data.Y, method)
    seconds, peak = time.time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    error = data.signal_error(posterior.predict(data.X_test))
    table = Table("gibbs-size", "Shape", "Seconds", "Peak GB", "Error", "Converged")
    table.add("500×5,000×20", f"{seconds:.0f}", f"{peak:.1f}", f"{error:.3f}", posterior.converged)


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (size, genotypes, likelihoods, calibration, heritability)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--methods", nargs="+", choices=list(TITLES), default=list(TITLES))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for name, method in itertools.product(arguments.parts, arguments.methods):
        parts[name](method)
