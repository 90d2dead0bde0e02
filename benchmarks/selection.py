"""Check credible sets, inclusion probabilities and explained variance against a simulated truth.

    SBMTL_DATA=DIR python benchmarks/selection.py [PART ...] [--methods auto gibbs]

The parts are size, genotypes, likelihoods, calibration and heritability. ``genotypes`` and
``likelihoods`` read their simulations from the folder ``peers``, beside DIR, which also has the
peers' recorded results.

A credible set is *true* if it holds a causal feature. A causal feature is *found* if a set has it.
"""

import argparse
import itertools
import time
import warnings
from collections import Counter
from typing import Any

import numpy as np
import problems
from isolation import peak_gigabytes_with_parent
from scipy.stats import zscore
from standard_errors import mean_and_error
from tables import Table

import sbmtl
from sbmtl.datasets import simulate

METHOD_TITLES = {"auto": "default", "gibbs": "sampler"}

# Each of these columns shows one count of ``tally_selection`` out of another.
PROPORTION_COLUMNS = {
    "True selections": ("true selections", "selections"),
    "True sets": ("true sets", "sets"),
    "Causal features found": ("causes found", "causes"),
    "Wrong tasks named": ("wrong tasks named", "tasks named"),
}
N_SEEDS_PER_LIKELIHOOD = 4

# The heritability is that of four traits, on every fifth marker of 1,000 mice.
N_TRAITS = 4
MARKER_STEP = 5
N_MICE = 1000
N_TRAIT_CAUSES = 5
# Each row has the proportions of variance that the causes and the background explain.
HERITABILITIES = [(0.3, 0), (0.15, 0.3), (0.05, 0.1), (0, 0.5)]
# The sampler is slow, and gets a single seed.
N_HERITABILITY_SEEDS = {"auto": 3, "gibbs": 1}

# Calibration is measured on these kinds of data.
KINDS = (
    "sparse",
    "genotypes",
    "missing targets",
    "labels",
    "background 0.05",
    "background 0.2",
    "pure noise",
)
# In two kinds every feature also has a tiny effect. These effects have this variance in total.
BACKGROUND_VARIANCES = {"background 0.05": 0.05, "background 0.2": 0.2}
N_ROWS = 300
N_FEATURES = 300
N_TASKS = 4
N_CAUSES = 6
# The first few causes act on one task each.
N_TASK_SPECIFIC_CAUSES = 2
N_SEEDS_PER_KIND = 20
# The first seeds of the kinds are this far apart, so that no two kinds share a seed.
SEED_SPACING = 1000
# A window of real genotypes starts before this marker, so that it ends within mice_hs.
MAX_FIRST_MARKER = 10_000
FALSE_DISCOVERY_RATE = 0.1
# The last bin reaches past 1, so that it holds the features whose inclusion is certain.
PIP_BIN_EDGES = [0, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99, 1.01]


def fit(
    X: np.ndarray, Y: np.ndarray, method: str, has_labels: bool = False, **options: Any
) -> sbmtl.Posterior:
    """Fit the regressor, or the classifier if the targets are labels."""
    if has_labels:
        estimator = sbmtl.SparseMultiTaskClassifier(method=method, random_state=0, **options)
    else:
        estimator = sbmtl.SparseMultiTaskRegressor(method=method, random_state=0, **options)
    return estimator.fit(X, Y).posterior_


def mouse_genotypes() -> np.ndarray:
    """Read the genotypes of mice_hs, (mice, markers)."""
    with np.load(problems.data_path("mice_hs")) as file:
        return file["X"]


def tally_selection(posterior: sbmtl.Posterior, W: np.ndarray) -> Counter[str]:
    """Count what a fit selects, and how much of it is true. The true W is features × tasks."""
    is_causal = W.any(1)
    is_selected = posterior.support()
    counts = Counter()
    counts["converged"] += posterior.converged
    counts["causes"] = is_causal.sum()
    counts["selections"] = is_selected.sum()
    counts["true selections"] = (is_selected & is_causal).sum()

    is_in_a_set = np.zeros(len(W), bool)
    for signal in posterior.signals().itertuples():
        members = [posterior.feature_names.index(name) for name in signal.features]
        named_tasks = [posterior.task_names.index(name) for name in signal.tasks]
        is_in_a_set[members] = True
        is_affected = W[members].any(0)
        counts["sets"] += 1
        counts["true sets"] += is_affected.any()
        counts["tasks named"] += len(named_tasks)
        counts["wrong tasks named"] += (~is_affected[named_tasks]).sum()
    counts["causes found"] = (is_in_a_set & is_causal).sum()
    return counts


def proportion_cells(counts: Counter[str]) -> list[str]:
    """Write the cells of ``PROPORTION_COLUMNS``."""
    return [f"{counts[part]} of {counts[whole]}" for part, whole in PROPORTION_COLUMNS.values()]


def sets_on_genotypes(method: str) -> None:
    """Check the credible sets on the genotype simulations, and compare them with the peers'."""
    simulations = problems.genotype_simulations()
    peer_results = problems.recorded_peer_results()
    peer_errors = peer_results.groupby(["problem", "method"])["error"].mean()
    mvsusie_results = peer_results[peer_results["method"] == "mvSuSiE"].groupby("problem")

    columns = ("Error ÷ best peer's", "Causal features found", "By mvSuSiE", "Seconds", "mvSuSiE's")
    peers_table = Table("sets-peers", "Fit", "Effects", *columns, n_keys=2)
    sets_table = Table(
        "sets", "Fit", "Effects", "Error", "Converged", *PROPORTION_COLUMNS, n_keys=2
    )
    for name in simulations["NAMES"]:
        tallies = []
        errors = []
        cpu_seconds = []
        for seed in range(problems.N_SEEDS):
            data = simulations["problem"](name, seed)
            start = time.process_time()
            posterior = fit(data["X"], data["Y"], method)
            cpu_seconds.append(time.process_time() - start)
            predictions = posterior.predict(data["X_test"])
            errors.append(problems.relative_signal_error(predictions, data["signal"]))
            tallies.append(tally_selection(posterior, data["W"]))

        # The peers were run on only the first few seeds.
        mvsusie = mvsusie_results.get_group(name)
        n_peer_seeds = len(mvsusie)
        counts = sum(tallies[:n_peer_seeds], Counter())
        peers_table.add(
            METHOD_TITLES[method],
            name,
            f"{np.mean(errors[:n_peer_seeds]) / peer_errors[name].min():.2f}",
            f"{counts['causes found']} of {counts['causes']}",
            int(mvsusie["found"].sum()),
            f"{np.mean(cpu_seconds[:n_peer_seeds]):.1f}",
            f"{mvsusie['cpu_seconds'].mean():.1f}",
        )

        counts = sum(tallies, Counter())
        sets_table.add(
            METHOD_TITLES[method],
            name,
            mean_and_error(errors),
            counts["converged"],
            *proportion_cells(counts),
        )


def discrete_targets(data: dict[str, np.ndarray], likelihood: str, seed: int) -> np.ndarray:
    """Turn a genotype simulation's targets into labels or counts, with the same values missing.

    A label is the sign of a target. The log rate of a Poisson count is the signal alone, and that
    of a negative binomial count includes the noise.
    """
    latent = data["X"] @ data["W"] if likelihood == "poisson" else np.nan_to_num(data["Y"])
    if likelihood == "probit":
        Y = latent > 0
    else:
        Y = np.random.default_rng(seed).poisson(np.exp(0.5 + latent))
    return np.where(np.isnan(data["Y"]), np.nan, Y)


def sets_for_likelihoods(method: str) -> None:
    """Check the default method's credible sets for labels and counts."""
    if method != "auto":
        return
    simulations = problems.genotype_simulations()
    table = Table("sets-likelihoods", "Targets", *PROPORTION_COLUMNS)
    for likelihood in ("probit", "poisson", "negative_binomial"):
        counts = Counter()
        for name, seed in itertools.product(simulations["NAMES"], range(N_SEEDS_PER_LIKELIHOOD)):
            data = simulations["problem"](name, seed)
            Y = discrete_targets(data, likelihood, seed)
            posterior = fit(data["X"], Y, method, likelihood=likelihood)
            counts.update(tally_selection(posterior, data["W"]))
        table.add(likelihood, *proportion_cells(counts))


def heritable_traits(
    genotypes: np.ndarray, causal_variance: float, background_variance: float, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Choose some mice and simulate their traits. Give X, Y, and each trait's heritability."""
    rng = np.random.default_rng(seed)
    X = rng.permutation(genotypes)[:N_MICE]
    standardized = zscore(X)
    causes = rng.choice(standardized, N_TRAIT_CAUSES, axis=1)
    causal_signal = zscore(causes @ rng.normal(size=(N_TRAIT_CAUSES, N_TRAITS)))
    background_signal = zscore(standardized @ rng.normal(size=(X.shape[1], N_TRAITS)))
    signal = causal_variance**0.5 * causal_signal + background_variance**0.5 * background_signal
    noise_variance = 1 - causal_variance - background_variance
    Y = signal + noise_variance**0.5 * rng.normal(size=signal.shape)
    return X, Y, signal.var(0) / Y.var(0)


def heritability(method: str) -> None:
    """Check the variance that a fit attributes to the selected features and to the background."""
    columns = ("Causes, background", "Selected", "Background", "Mean error of their sum")
    table = Table("heritability", "Fit", *columns, n_keys=2)
    genotypes = mouse_genotypes()[:, ::MARKER_STEP].astype(float)
    for causal_variance, background_variance in HERITABILITIES:
        estimates = []
        errors = []
        for seed in range(N_HERITABILITY_SEEDS[method]):
            X, Y, truth = heritable_traits(genotypes, causal_variance, background_variance, seed)
            explained = fit(X, Y, method).explained_variance()[["selected", "background"]]
            estimates.append(explained)
            errors.append(explained.sum(axis=1) - truth)
        mean_selected, mean_background = np.mean(estimates, axis=(0, 1))
        table.add(
            METHOD_TITLES[method],
            f"{causal_variance}, {background_variance}",
            f"{mean_selected:.3f}",
            f"{mean_background:.3f}",
            f"{np.abs(errors).mean():.3f}",
        )


def linked_features(kind: str, seed: int, rng: np.random.Generator) -> np.ndarray:
    """Give standardised features: a window of real genotypes, or a correlated normal sequence."""
    if kind == "genotypes":
        genotypes = mouse_genotypes()
        first_marker = rng.integers(MAX_FIRST_MARKER)
        mice = rng.permutation(len(genotypes))[:N_ROWS]
        X = genotypes[mice, first_marker : first_marker + N_FEATURES].astype(float)
    else:
        X = simulate(N_ROWS, N_FEATURES, 1, n_active=0, feature_correlation=0.9, seed=seed).X
    return (X - X.mean(0)) / X.std(0)


def sparse_weights(n_causes: int, rng: np.random.Generator) -> np.ndarray:
    """Draw W, features × tasks. The tasks share half of the variance of a cause's effects."""
    causes = rng.choice(N_FEATURES, n_causes, replace=False)
    shared_effects = rng.normal(size=(n_causes, 1))
    specific_effects = rng.normal(size=(n_causes, N_TASKS))
    W = np.zeros((N_FEATURES, N_TASKS))
    W[causes] = 0.25 * (shared_effects + specific_effects)
    for task, cause in enumerate(causes[:N_TASK_SPECIFIC_CAUSES]):
        W[cause, np.arange(N_TASKS) != task] = 0
    return W


def simulate_kind(kind: str, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give X, Y, and a mask of the causal features. An effect in the background does not count."""
    rng = np.random.default_rng(seed)
    X = linked_features(kind, seed, rng)
    W = sparse_weights(0 if kind == "pure noise" else N_CAUSES, rng)
    Y = X @ W + rng.normal(size=(N_ROWS, N_TASKS))
    if kind in BACKGROUND_VARIANCES:
        Y += X @ rng.normal(size=W.shape) * np.sqrt(BACKGROUND_VARIANCES[kind] / N_FEATURES)
    if kind == "missing targets":
        # Each task is usually missing where one of the first features is high.
        is_missing = (X[:, :N_TASKS] > 0.3) & (rng.random(Y.shape) < 0.8)
        Y[is_missing] = np.nan
    if kind == "labels":
        Y = Y > 0.5
    return X, Y, W.any(1)


def tabulate_false_discoveries(method: str, counts_by_kind: dict[str, Counter[str]]) -> None:
    columns = ("Data", "Converged", "Selected", "False", "False proportion")
    table = Table("fdr", "Fit", *columns, n_keys=2)
    rows = counts_by_kind | {"all": sum(counts_by_kind.values(), Counter())}
    for kind, counts in rows.items():
        table.add(
            METHOD_TITLES[method],
            kind,
            f"{counts['converged']} of {counts['fits']}",
            counts["selections"],
            counts["false selections"],
            f"{counts['false selections'] / max(counts['selections'], 1):.3f}",
        )


def tabulate_inclusion_probabilities(
    method: str, pooled_features: dict[str, list[tuple[np.ndarray, np.ndarray]]]
) -> None:
    """Compare the mean inclusion probability in each bin with the proportion that are causal.

    For each title, ``pooled_features`` has the probabilities and the causal mask of every fit.
    """
    table = Table("pip", "Fit", "Data", "`pip` from", *map(str, PIP_BIN_EDGES[:-1]), n_keys=3)
    for title, fits in pooled_features.items():
        pip = np.concatenate([probabilities for probabilities, _ in fits])
        is_causal = np.concatenate([mask for _, mask in fits])
        n_features, _ = np.histogram(pip, PIP_BIN_EDGES)
        table.add(METHOD_TITLES[method], title, "Features", *n_features)
        for name, values in [("Mean pip", pip), ("Proportion that matter", is_causal)]:
            sums, _ = np.histogram(pip, PIP_BIN_EDGES, weights=values.astype(float))
            cells = [f"{mean:.3f}" for mean in sums / n_features]
            table.add(METHOD_TITLES[method], title, name, *cells)


def calibration(method: str) -> None:
    """Check the false discovery rate, and the inclusion probabilities, on each kind of data."""
    counts_by_kind = {kind: Counter() for kind in KINDS}
    pooled_features = {"No background": [], "Background": []}
    for index, (kind, counts) in enumerate(counts_by_kind.items()):
        title = "Background" if kind in BACKGROUND_VARIANCES else "No background"
        first_seed = SEED_SPACING * index
        for seed in range(first_seed, first_seed + N_SEEDS_PER_KIND):
            X, Y, is_causal = simulate_kind(kind, seed)
            posterior = fit(X, Y, method, has_labels=kind == "labels")
            is_selected = posterior.support(fdr=FALSE_DISCOVERY_RATE)
            counts["fits"] += 1
            counts["converged"] += posterior.converged
            counts["selections"] += is_selected.sum()
            counts["false selections"] += (is_selected & ~is_causal).sum()
            pooled_features[title].append((posterior.pip, is_causal))
    tabulate_false_discoveries(method, counts_by_kind)
    tabulate_inclusion_probabilities(method, pooled_features)


def sampler_on_a_large_problem(method: str) -> None:
    """Measure the time, memory and error of the Gibbs sampler."""
    if method != "gibbs":
        return
    data = simulate(500, 5000, 20, n_active=50, feature_correlation=0.7)
    start = time.perf_counter()
    posterior = fit(data.X, data.Y, method)
    seconds = time.perf_counter() - start
    peak = peak_gigabytes_with_parent()
    error = data.signal_error(posterior.predict(data.X_test))
    table = Table("gibbs-size", "Shape", "Seconds", "Peak GB", "Error", "Converged")
    table.add("500×5,000×20", f"{seconds:.0f}", f"{peak:.1f}", f"{error:.3f}", posterior.converged)


# "size" comes first, because the peak memory is that of the whole process.
PARTS = {
    "size": sampler_on_a_large_problem,
    "genotypes": sets_on_genotypes,
    "likelihoods": sets_for_likelihoods,
    "calibration": calibration,
    "heritability": heritability,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    methods = list(METHOD_TITLES)
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for part, method in itertools.product(arguments.parts, arguments.methods):
        PARTS[part](method)


if __name__ == "__main__":
    main()
