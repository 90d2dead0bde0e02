"""Check the parts of a model that users declare in code against NUTS and against a simulated truth.

    python benchmarks/declared.py [statements] [large] [covariances] [weights]

Times are CPU seconds. A *warm* time is that of a second fit of the same shape.
"""

import functools
import itertools
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from tables import Table

import sbmtl
from sbmtl import Model, priors
from sbmtl.datasets import simulate

APPROXIMATIONS = {"EP": sbmtl.fit_ep, "VI": sbmtl.fit_vi}

N_CLADES = 2
SPECIES_PER_CLADE = 3
N_BANDS = 6
CHANNELS_PER_BAND = 10


class DirichletLaplace(priors.Prior):
    """The prior of Bhattacharya, Pati, Pillai and Dunson (2015), with a = 1/2."""

    def sample_precisions(self, n_tasks: int, group_sizes: np.ndarray) -> jax.Array:
        n_groups = len(group_sizes)
        proportions = numpyro.sample("proportions", dist.Dirichlet(jnp.full(n_groups, 0.5)))
        total = numpyro.sample("total", dist.Gamma(n_groups / 2, 0.5))
        local = numpyro.sample("local", dist.Exponential(0.5).expand([n_groups]).to_event(1))
        return 1 / (local * (proportions * total) ** 2)


class RandomWalk(priors.Prior):
    """ln γ is a random walk along the groups, whose level and size of step are sampled."""

    def sample_precisions(self, n_tasks: int, group_sizes: np.ndarray) -> jax.Array:
        level = numpyro.sample("level", dist.Normal(3.0, 2.0))
        step_size = numpyro.sample("step_size", dist.HalfNormal(2.0))
        steps = numpyro.sample("steps", dist.Normal().expand(group_sizes.shape).to_event(1))
        return jnp.exp(level + step_size * steps.cumsum())


STATEMENT_PRIORS = {
    "Dirichlet–Laplace": DirichletLaplace(),
    "R2D2": priors.R2D2(),
    "random walk": RandomWalk(),
}


class Pagel(priors.Covariance):
    """Pagel's λ weakens the correlations that a phylogeny implies."""

    phylogeny: np.ndarray
    strength: float | None = priors.learnt(0.5, low=0, high=1)

    def matrix(self, size: int) -> Any:
        return self.strength * self.phylogeny + (1 - self.strength) * np.eye(size)


class Kernel(priors.Covariance):
    """A squared exponential kernel over equally spaced positions."""

    length: float | None = priors.learnt(1.0)

    def matrix(self, size: int) -> Any:
        distances = np.subtract.outer(range(size), range(size))
        return jnp.exp(-((distances / self.length) ** 2) / 2)


def simulate_species(strength: float, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give X, Y and the phylogeny of two clades of species, on which 60 features have effects."""
    rng = np.random.default_rng(seed)
    clade = 0.9 + 0.1 * np.eye(SPECIES_PER_CLADE)
    phylogeny = np.kron(np.eye(N_CLADES), clade)
    covariance = Pagel(phylogeny=phylogeny, strength=strength).matrix(len(phylogeny))
    W = 0.3 * rng.multivariate_normal(np.zeros(len(phylogeny)), covariance, 60)
    X = rng.normal(size=(150, 60))
    return X, X @ W + rng.normal(size=(150, len(phylogeny))), phylogeny


def simulate_bands(length: float, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give X, Y and the bands of a spectrum. Half of the bands have weights that vary smoothly."""
    rng = np.random.default_rng(seed)
    kernel = np.array(Kernel(length=length).matrix(CHANNELS_PER_BAND), float)
    by_band = rng.multivariate_normal(
        np.zeros(CHANNELS_PER_BAND), kernel, (3, N_BANDS), check_valid="ignore"
    )
    by_band[:, 1::2] = 0
    X = rng.normal(size=(120, N_BANDS * CHANNELS_PER_BAND))
    Y = 0.4 * X @ by_band.reshape(3, -1).T + rng.normal(size=(120, 3))
    return X, Y, np.repeat(range(N_BANDS), CHANNELS_PER_BAND)


def timed(fit: Callable[..., sbmtl.Posterior], *arguments: Any) -> tuple[sbmtl.Posterior, float]:
    start = time.process_time()
    posterior = fit(*arguments, progress=False)
    return posterior, time.process_time() - start


def statements_against_nuts() -> None:
    """Fit three priors that are written as statements, to measurements and to labels."""
    columns = "Prior", "Targets", "EP", "VI", "EP, warm s", "VI, warm s", "NUTS, s"
    table = Table("statements", *columns, n_keys=2)
    for (name, prior), likelihood in itertools.product(
        STATEMENT_PRIORS.items(), ("gaussian", "probit")
    ):
        data = simulate(80, 16, 3, 4, labels=likelihood == "probit", seed=2)
        model = Model(prior, likelihood=likelihood, hold_scale=True, noise="per_task")
        nuts, nuts_seconds = timed(sbmtl.fit_nuts, model, data.X, data.Y)
        distances = []
        times = []
        for fit in APPROXIMATIONS.values():
            timed(fit, model, data.X, data.Y)
            posterior, seconds = timed(fit, model, data.X, data.Y)
            distances.append(f"{np.abs((posterior.coef - nuts.coef) / nuts.coef_std).mean():.2f}")
            times.append(f"{seconds:.1f}")
        table.add(name, likelihood, *distances, *times, f"{nuts_seconds:.0f}")


def statements_on_many_features() -> None:
    """Time the first fit of each prior to 200×2,000×5, and give its error against the signal."""
    data = simulate(200, 2000, 5, 10)
    table = Table("statements-large", "Prior", "Method", "Seconds", "Error", "Converged", n_keys=2)
    for (name, prior), method in itertools.product(STATEMENT_PRIORS.items(), APPROXIMATIONS):
        posterior, seconds = timed(APPROXIMATIONS[method], Model(prior), data.X, data.Y)
        error = data.signal_error(posterior.predict(data.X_test))
        table.add(name, method, f"{seconds:.0f}", f"{error:.2f}", posterior.converged)


def recovered_covariances() -> None:
    """Estimate Pagel's λ and a kernel's length scale by each method."""
    methods = APPROXIMATIONS | {"NUTS": functools.partial(sbmtl.fit_nuts, chains=1, warmup=300)}
    table = Table("declared-covariances", "Value", "Truth", *methods, n_keys=2)

    def tabulate(name: str, truth: float, model: Model, X: Any, Y: Any, value_of: Callable) -> None:
        fits = [timed(fit, model, X, Y) for fit in methods.values()]
        cells = [f"{value_of(fit.model):.2f} ({seconds:.0f} s)" for fit, seconds in fits]
        table.add(name, truth, *cells)

    for strength in (0.2, 0.8):
        X, Y, phylogeny = simulate_species(strength, seed=1)
        model = Model(
            priors.Laplace(), task_covariance=Pagel(phylogeny=phylogeny), noise="per_task"
        )
        tabulate("Pagel's λ", strength, model, X, Y, lambda model: model.task_covariance.strength)
    X, Y, groups = simulate_bands(length=2.0, seed=1)
    model = Model(priors.Laplace(), groups=groups, group_covariance=Kernel(), noise="per_task")
    tabulate("Length scale", 2.0, model, X, Y, lambda model: model.group_covariance.length)


def weights_in_own_program() -> None:
    """Sample a horseshoe with an LKJ prior between the tasks, by ``sample_W`` and by hand."""
    X, Y = simulate(60, 12, 3, 3)[:2]

    def by_sample_w() -> jax.Array:
        model = Model(priors.Horseshoe(scale=0.1), task_covariance=dist.LKJ(3, 2.0), tau=1.0)
        return model.sample_W(3, 12)

    def by_hand() -> jax.Array:
        root = jnp.linalg.cholesky(numpyro.sample("correlation", dist.LKJ(3, 2.0)))
        local = numpyro.sample("local", dist.HalfCauchy(1.0).expand([12]).to_event(1))
        z = numpyro.sample("z", dist.Normal().expand([3, 12]).to_event(2))
        return numpyro.deterministic("W", root @ z * 0.1 * local)

    def program(sample_weights: Callable[[], jax.Array]) -> None:
        numpyro.sample("Y", dist.Normal(X @ sample_weights().T, 1.0).to_event(2), obs=Y)

    table = Table("own-program", "Program", "Divergences", "Smallest ESS of W", "Seconds")
    for name, sample_weights in {"`sample_W`": by_sample_w, "By hand": by_hand}.items():
        kernel = NUTS(program, target_accept_prob=0.9)
        run = MCMC(kernel, num_warmup=500, num_samples=1000, progress_bar=False)
        start = time.process_time()
        run.run(jax.random.key(0), sample_weights)
        ess = effective_sample_size(np.array(run.get_samples(group_by_chain=True)["W"]))
        seconds = time.process_time() - start
        n_divergent = int(run.get_extra_fields()["diverging"].sum())
        table.add(name, f"{n_divergent} of 1,000", f"{ess.min():.0f}", f"{seconds:.0f}")


PARTS = {
    "statements": statements_against_nuts,
    "large": statements_on_many_features,
    "covariances": recovered_covariances,
    "weights": weights_in_own_program,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
