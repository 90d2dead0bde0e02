"""Check the calibration of NUTS by simulation, and the coverage and sign errors of VI and EP.

    python benchmarks/calibration.py [sbc|coverage|simulations ...] [--repeats N]

``sbc`` is simulation-based calibration. A *site* is a named variable of the NumPyro program.
"""

import argparse
import itertools
import warnings
from collections.abc import Iterable

import jax
import numpy as np
import problems
from numpyro import handlers
from numpyro.infer import MCMC, NUTS
from numpyro.infer.reparam import TransformReparam
from scipy import stats
from standard_errors import ratio_and_error
from tables import Table

import sbmtl
from sbmtl import priors
from sbmtl.datasets import Simulation, simulate

type Sites = dict[str, np.ndarray]
# Each simulation is paired with the posterior that was fitted to it.
type Fits = list[tuple[Simulation, sbmtl.Posterior]]

# The model of simulation-based calibration has a pair of features and two single features.
GROUPS = [0, 0, 1, 2]
N_SBC_ROWS = 12
N_SBC_REPEATS = 300
N_WARMUP = 200
# Only one draw in this many is ranked, so that the ranked draws are nearly independent.
THINNING = 10
# The truth then has one of 40 ranks, which fill five bins equally.
N_RANKED_DRAWS = 39
N_RANK_BINS = 5

# A 95% interval reaches this many standard deviations to each side of the mean.
NORMAL_QUANTILE = 1.96
# A fit is confident of a weight's sign if the weight's lfsr is below this.
MAX_CONFIDENT_LFSR = 0.05
# The proportion of missing targets rises from none in the first task to 60% in the last.
MISSING_BY_TASK = np.linspace(0, 0.6, 5)
# The seeds of the simulations start here, apart from those of the accuracy benchmark.
FIRST_SIMULATION_SEED = 100
N_PURE_NOISE_SEEDS = 40

RELIABILITY_COLUMNS = (
    "95% predictive",
    "95% active weights",
    "false signs",
    "false support",
    "active found",
)


def sbc_model() -> sbmtl.Model:
    """Declare the model that ``simulate_by_hand`` draws from."""
    return sbmtl.Model(
        priors.StudentT(omega=3.0, phi=6.0),
        rank=1,
        groups=GROUPS,
        group_covariance=priors.InverseWishart(upsilon=6.0, lambda_=4.0),
        likelihood=["gaussian", "probit"],
        noise_variance=1.0,
        tau=0.5,
    )


def simulate_by_hand(rng: np.random.Generator, X: np.ndarray) -> tuple[Sites, np.ndarray]:
    """Draw the sites of ``sbc_model``, and its targets, from eq. 6 of the paper.

    This uses only NumPy and SciPy, so that an error in the NumPyro program cannot cancel itself.
    """
    n_rows, n_features = X.shape
    n_tasks = 2
    pair_size = 2
    sqrt_tau = np.sqrt(0.5)

    # Each γ is a gamma variable with the shape ω = 3 and the rate φ/2 = 3.
    gamma = rng.gamma(3.0, 1 / 3.0, size=len(set(GROUPS)))
    V = rng.normal(0, sqrt_tau, (n_tasks, 1))
    # The pair's Ω has Dᵢ + υ − 1 degrees of freedom and the scale λI, with υ = 6 and λ = 4.
    Omega = stats.invwishart(pair_size + 6 - 1, 4 * np.eye(pair_size)).rvs(random_state=rng)

    feature_root = np.diag(gamma[GROUPS] ** -0.5)
    feature_root[:pair_size, :pair_size] = np.linalg.cholesky(Omega / gamma[0])
    shared_weights = V @ rng.normal(size=(1, n_features))
    specific_weights = sqrt_tau * rng.normal(size=(n_tasks, n_features))
    W = (shared_weights + specific_weights) @ feature_root.T
    mu = rng.normal(0, 5, n_tasks)

    Y = X @ W.T + mu + rng.normal(size=(n_rows, n_tasks))
    # The Gaussian task lacks its first three values, and the probit task shows only its sign.
    Y[:3, 0] = np.nan
    Y[:, 1] = Y[:, 1] > 0
    return {"W": W, "mu": mu, "gamma": gamma, "V": V, "Omega_2": Omega[None]}, Y


def ranked_quantities(sites: Sites) -> dict[str, np.ndarray]:
    """Pick the scalars whose ranks are checked, from the true sites or from their draws."""
    return {
        "W, Gaussian task": sites["W"][..., 0, 0],
        "W, probit task": sites["W"][..., 1, 3],
        "μ": sites["mu"][..., 0],
        "γ of a pair": sites["gamma"][..., 0],
        "γ of a singleton": sites["gamma"][..., 2],
        "Ω off the diagonal": sites["Omega_2"][..., 0, 0, 1],
        "Σ off the diagonal": sites["V"][..., 0, 0] * sites["V"][..., 1, 0],
    }


def simulation_based_calibration(n_repeats: int) -> None:
    """Tabulate the ranks of the truth among the draws of NUTS.

    The ranks are uniform if both the program and the sampler are right.
    """
    non_centered = {"W": TransformReparam(), "Z": TransformReparam()}
    program = handlers.reparam(sbc_model(), config=non_centered)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(N_SBC_ROWS, len(GROUPS)))

    @jax.jit
    def sample(key: jax.Array, Y: jax.Array) -> tuple[dict[str, jax.Array], jax.Array]:
        sampler = MCMC(
            NUTS(program, target_accept_prob=0.9),
            num_warmup=N_WARMUP,
            num_samples=N_RANKED_DRAWS * THINNING,
            progress_bar=False,
        )
        sampler.run(key, X, Y)
        return sampler.get_samples(), sampler.get_extra_fields()["diverging"].mean()

    ranks = {}
    divergence_rates = []
    with jax.enable_x64(True):
        for seed in range(n_repeats):
            true_sites, Y = simulate_by_hand(rng, X)
            drawn_sites, divergence_rate = jax.device_get(sample(jax.random.key(seed), Y))
            divergence_rates.append(divergence_rate)
            draws = ranked_quantities(drawn_sites)
            for name, truth in ranked_quantities(true_sites).items():
                rank = (draws[name][::THINNING] < truth).sum()
                ranks.setdefault(name, []).append(rank)

    print(f"{np.mean(divergence_rates):.2%} of transitions diverged.")
    table = Table("sbc", "quantity", "ranks by fifth", "p of uniformity")
    for name, ranks_of_quantity in ranks.items():
        bins = np.array(ranks_of_quantity) * N_RANK_BINS // (N_RANKED_DRAWS + 1)
        counts = np.bincount(bins, minlength=N_RANK_BINS)
        table.add(name, " ".join(map(str, counts)), f"{stats.chisquare(counts).pvalue:.2f}")


def pooled_percentage(masks: Iterable[np.ndarray]) -> str:
    """Write the percentage of True in all the masks together, which come one from each data set.

    The standard error comes from the spread between the data sets.
    """
    n_true, n_entries = np.transpose([(mask.sum(), mask.size) for mask in masks])
    if not n_entries.any():
        return "none"
    return ratio_and_error(100 * n_true, n_entries, digits=1)


def predictive_coverage(fits: Fits) -> str:
    """Write the percentage of test targets that lie in their 95% predictive intervals."""
    is_covered = []
    for truth, posterior in fits:
        mean, std = posterior.predict(truth.X_test, return_std=True)
        is_covered.append(np.abs(truth.Y_test - mean) <= NORMAL_QUANTILE * std)
    return pooled_percentage(is_covered)


def reliability_of_weights(fits: Fits) -> list[str]:
    """Write four percentages.

    They are of the active weights that lie in their 95% intervals, of the confident signs that are
    wrong, of the selected features that are null, and of the active features that are selected.
    """
    covered_weights = []
    wrong_signs = []
    false_selections = []
    selected_active_features = []
    for truth, posterior in fits:
        is_covered = np.abs(posterior.coef - truth.coef) <= NORMAL_QUANTILE * posterior.coef_std
        covered_weights.append(is_covered[:, truth.active])
        has_wrong_sign = np.sign(posterior.coef) != np.sign(truth.coef)
        wrong_signs.append(has_wrong_sign[posterior.lfsr < MAX_CONFIDENT_LFSR])
        is_selected = posterior.support()
        false_selections.append(~truth.active[is_selected])
        selected_active_features.append(is_selected[truth.active])
    return [
        pooled_percentage(masks)
        for masks in (covered_weights, wrong_signs, false_selections, selected_active_features)
    ]


def fit_by_method(method: str, truth: Simulation, likelihood: str) -> sbmtl.Posterior:
    """Fit a simulation by EP, or by VI with the guide of this name."""
    prior = priors.VarianceGamma() if method == "EP" else priors.StudentT()
    model = sbmtl.Model(prior, groups=truth.groups, likelihood=likelihood, noise="per_task")
    if method == "EP":
        return sbmtl.fit_ep(model, truth.X, truth.Y, progress=False)
    return sbmtl.fit_vi(model, truth.X, truth.Y, guide=method, progress=False)


def coverage(n_repeats: int) -> None:
    """Compare the reliability of EP and VI's guides, with labels, groups and missing targets."""
    table = Table(
        "coverage", "Targets", "Groups", "Missing", "Method", *RELIABILITY_COLUMNS, n_keys=4
    )
    n_active_features = 9
    settings = itertools.product([False, True], [1, 3], [False, True])
    for has_labels, group_size, has_missing in settings:
        truths = [
            simulate(
                n_rows=150,
                n_features=60,
                n_tasks=len(MISSING_BY_TASK),
                n_active=n_active_features // group_size,
                labels=has_labels,
                group_size=group_size,
                missing=MISSING_BY_TASK if has_missing else 0.0,
                seed=seed,
            )
            for seed in range(n_repeats)
        ]
        likelihood = "probit" if has_labels else "gaussian"
        for method in ("paper", "joint", "groups", "EP"):
            fits = [(truth, fit_by_method(method, truth, likelihood)) for truth in truths]
            table.add(
                "probit" if has_labels else "Gaussian",
                "of 3" if group_size > 1 else "no",
                "0–60%" if has_missing else "no",
                method,
                "" if has_labels else predictive_coverage(fits),
                *reliability_of_weights(fits),
            )


def simulations(n_repeats: int) -> None:
    """Check the regressor's defaults on the accuracy benchmark's simulations, and on pure noise."""
    table = Table("calibration", "Simulation", *RELIABILITY_COLUMNS)
    for name in problems.SIMULATIONS:
        fits = []
        for seed in range(FIRST_SIMULATION_SEED, FIRST_SIMULATION_SEED + n_repeats):
            truth = problems.simulation(name, seed)
            regressor = sbmtl.SparseMultiTaskRegressor(groups=truth.groups).fit(truth.X, truth.Y)
            fits.append((truth, regressor.posterior_))
        table.add(name, predictive_coverage(fits), *reliability_of_weights(fits))
    pure_noise()


def pure_noise() -> None:
    """Count the fits that select a feature when no feature has an effect."""
    n_selecting = 0
    for seed in range(N_PURE_NOISE_SEEDS):
        noise = simulate(100, 500, 5, n_active=0, seed=seed)
        if sbmtl.SparseMultiTaskRegressor().fit(noise.X, noise.Y).support_.any():
            n_selecting += 1
    table = Table("pure-noise", "Data", "Fits that selected anything")
    table.add("Pure noise, 100×500×5", f"{n_selecting} of {N_PURE_NOISE_SEEDS}")


# Each part has its function, and its usual number of repeats.
PARTS = {
    "sbc": (simulation_based_calibration, N_SBC_REPEATS),
    "coverage": (coverage, problems.N_SEEDS),
    "simulations": (simulations, problems.N_SEEDS),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--repeats", type=int)
    arguments = parser.parse_args()
    warnings.simplefilter("once")
    for name in arguments.parts:
        run_part, usual_repeats = PARTS[name]
        run_part(arguments.repeats or usual_repeats)


if __name__ == "__main__":
    main()
