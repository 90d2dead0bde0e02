"""Checking whether the chains of a sampler agree."""

import numpy as np


def largest_r_hat(draws: np.ndarray) -> float:
    """Give the largest split R-hat among the quantities that vary in draws, (chain, draw, ...).

    It is ArviZ's ``rhat(method="split")``, which would take a short fit's time just to import.
    """
    n_chains, n_draws = draws.shape[:2]
    flat = draws.reshape(n_chains, n_draws, -1)
    varies = np.ptp(flat, axis=(0, 1)) > 0
    if not varies.any():
        return 1.0

    by_quantity = np.moveaxis(flat[..., varies], -1, 0)
    even_length = n_draws - n_draws % 2
    half_chains = np.concatenate(np.split(by_quantity[..., :even_length], 2, axis=-1), axis=1)
    within = half_chains.var(-1, ddof=1).mean(-1)
    between = half_chains.mean(-1).var(-1, ddof=1)
    with np.errstate(divide="ignore"):
        return float(np.sqrt(1 - 2 / even_length + between / within).max(initial=1))
