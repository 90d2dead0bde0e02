"""Simulation-based calibration of NUTS, and the coverage and sign errors of VI and EP.

python benchmarks/calibration.py [sbc|coverage|simulations ...] [--repeats N]
"""

import argparse
import itertools
import warnings

import jax
import numpy as np
import problems
from isolation import ratio_and_error
from numpyro import handlers
from numpyro.infer import MCMC, NUTS
from numpyro.infer.reparam import TransformReparam
from scipy import stats
from tables import Table

import sbmtl
from sbmtl import priors

GROUPS = [0, 0, 1, 2]
BINS, THINNING, KEPT = 5, 10, 39


def simulate_by_hand(rng, X):
    """Eq. 6 in NumPy and SciPy, so that an error in the NumPyro program cannot cancel."""
    gamma, V = rng.gamma(3.0, 1 / 3.0, 3), rng.normal(0, np.sqrt(0.5), (2, 1))
    omega = stats.invwishart(2 + 6 - 1, 4 * np.eye(2)).rvs(random_state=rng)
    root = np.diag(gamma[GROUPS] ** -0.5)
    root[:2, :2] = np.linalg.cholesky(omega / gamma[0])
    W = (V @ rng.normal(size=(1, 4)) + np.sqrt(0.5) * rng.normal(size=(2, 4))) @ root.T
    mu = rng.normal(0, 5, 2)
    Y = X @ W.T + mu + rng.normal(size=(len(X), 2))
    Y[:, 1], Y[:3, 0] = Y[:, 1] > 0, np.nan
    return {"W": W, "mu": mu, "gamma": gamma, "V": V, "Omega_2": omega[None]}, Y


def checked_quantities(site):
    return {
        "W, Gaussian task": site["W"][..., 0, 0],
        "W, probit task": site["W"][..., 1, 3],
        "μ": site["mu"][..., 0],
        "γ of a pair": site["gamma"][..., 0],
        "γ of a singleton": site["gamma"][..., 2],
        "Ω off the diagonal": site["Omega_2"][..., 0, 0, 1],
        "Σ off the diagonal": site["V"][..., 0, 0] * site["V"][..., 1, 0],
    }


def simulation_based_calibration(repeats):
    """If program and sampler are right, the truth's rank among the draws is uniform."""
    model = sbmtl.Model(
        priors.StudentT(omega=3.0, phi=6.0),
        rank=1,
        groups=GROUPS,
        group_covariance=priors.InverseWishart(upsilon=6.0, lambda_=4.0),
        likelihood=["gaussian", "probit"],
        noise_variance=1.0,
        tau=0.5,
    )
    program = handlers.reparam(model, config={"W": TransformReparam(), "Z": TransformReparam()})
    rng, ranks, divergences = np.random.default_rng(0), [], []
    X = rng.normal(size=(12, 4))

    @jax.jit
    def sample(key, Y):
        kernel = NUTS(program, target_accept_prob=0.9)
        sampler = MCMC(kernel, num_warmup=200, num_samples=KEPT * THINNING, progress_bar=False)
        sampler.run(key, X, Y)
        return sampler.get_samples(), sampler.get_extra_fields()["diverging"].mean()

    with jax.enable_x64(True):
        for seed in range(repeats):
            truth, Y = simulate_by_hand(rng, X)
            draws, diverged = jax.tree.map(np.asarray, sample(jax.random.key(seed), Y))
            true, drawn = checked_quantities(truth), checked_quantities(draws)
            ranks.append([(drawn[name][::THINNING] < true[name]).sum() for name in true])
            divergences.append(diverged)
    print(f"{np.mean(divergences):.2%} of transitions diverged.")
    table = Table("sbc", "quantity", "ranks by fifth", "p of uniformity")
    for name, column in zip(true, np.transpose(ranks), strict=True):
        counts = np.bincount(column * BINS // (KEPT + 1), minlength=BINS)
        table.add(name, " ".join(map(str, counts)), f"{stats.chisquare(counts).pvalue:.2f}")


def percentage(masks):
    """Of all cells, with its standard error from the spread between the data sets."""
    hits, counts = np.transpose([(mask.sum(), mask.size) for mask in masks])
    return ratio_and_error(100 * hits, counts, digits=1) if counts.any() else "none"


def reliability(pairs):
    """Active weights inside their 95% interval, wrong signs below lfsr 0.05, false support."""
    return [
        percentage(
            (np.abs(fit.coef - t.coef) <= 1.96 * fit.coef_std)[:, t.active] for t, fit in pairs
        ),
        percentage((np.sign(fit.coef) != np.sign(t.coef))[fit.lfsr < 0.05] for t, fit in pairs),
        percentage(~t.active[fit.support()] for t, fit in pairs),
        percentage(fit.support()[t.active] for t, fit in pairs),
    ]


def predictive_coverage(pairs):
    predictions = [(t.Y_test, *fit.predict(t.X_test, return_std=True)) for t, fit in pairs]
    return percentage(np.abs(Y - mean) <= 1.96 * std for Y, mean, std in predictions)


HEADINGS = "95% predictive", "95% active weights", "false signs", "false support", "active found"


def coverage(repeats):
    table = Table("coverage", "Targets", "Groups", "Missing", "Method", *HEADINGS, n_keys=4)
    for labels, size, has_missing in itertools.product([False, True], [1, 3], [False, True]):
        options = {
            "labels": labels,
            "group_size": size,
            "missing": has_missing * np.linspace(0, 0.6, 5),
        }
        truths = [
            sbmtl.datasets.simulate(150, 60, 5, 9 // size, seed=s, **options)
            for s in range(repeats)
        ]
        declared = {
            "groups": truths[0].groups,
            "likelihood": "probit" if labels else "gaussian",
            "noise": "per_task",
        }
        for method in ("paper", "joint", "groups", "EP"):
            if method == "EP":
                model = sbmtl.Model(priors.VarianceGamma(), **declared)
                pairs = [(t, sbmtl.fit_ep(model, t.X, t.Y, progress=False)) for t in truths]
            else:
                model = sbmtl.Model(priors.StudentT(), **declared)
                pairs = [
                    (t, sbmtl.fit_vi(model, t.X, t.Y, guide=method, progress=False)) for t in truths
                ]
            setting = (
                "probit" if labels else "Gaussian",
                "of 3" if size > 1 else "no",
                "0–60%" if has_missing else "no",
            )
            table.add(
                *setting, method, "" if labels else predictive_coverage(pairs), *reliability(pairs)
            )


def simulations(repeats):
    """The estimator's defaults on the accuracy benchmark's simulations, and on pure noise."""
    table = Table("calibration", "Simulation", *HEADINGS)
    for name in problems.SIMULATIONS:
        truths = [problems.simulation(name, seed) for seed in range(100, 100 + repeats)]
        pairs = [
            (t, sbmtl.SparseMultiTaskRegressor(groups=t.groups).fit(t.X, t.Y).posterior_)
            for t in truths
        ]
        table.add(name, predictive_coverage(pairs), *reliability(pairs))
    noise = [sbmtl.datasets.simulate(100, 500, 5, 0, seed=seed) for seed in range(40)]
    found = sum(sbmtl.SparseMultiTaskRegressor().fit(t.X, t.Y).support_.any() for t in noise)
    table = Table("pure-noise", "Data", "Fits that selected anything")
    table.add("Pure noise, 100×500×5", f"{found} of {len(noise)}")


def main():
    parts = {
        "sbc": (simulation_based_calibration, 300),
        "coverage": (coverage, problems.N_SEEDS),
        "simulations": (simulations, problems.N_SEEDS),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--repeats", type=int)
    arguments = parser.parse_args()
    warnings.simplefilter("once")
    for run, repeats in map(parts.get, arguments.parts):
        run(arguments.repeats or repeats)


if __name__ == "__main__":
    main()
