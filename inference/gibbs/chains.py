"""This module advances the chains, in several processes if that is worth their start.

Each chain has its own random numbers, so its draws are the same wherever it runs.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

import joblib
import numpy as np
from tqdm import tqdm

from ..numerics.backend import JAX, NUMPY
from .sampler import Draw, Sampler
from .sweep import sweep
from .trace import StoredDraw, store_draw

# The time of a sweep is measured on this many sweeps of each chain.
_N_TIMED_SWEEPS = 2
# Other processes take about a second to start, and are used for work of over this many seconds.
MIN_SECONDS_FOR_PROCESSES = 4.0
# The chains report back after at most this many sweeps, so that the progress bar moves.
_MAX_SWEEPS_AT_ONCE = 200


class _Chain(NamedTuple):
    """This is all that one chain needs to go on."""

    rng: np.random.Generator
    latest: Draw


def _advance(
    sampler: Sampler, chain: _Chain, numbers: range, thinning: int, has_jax: bool
) -> tuple[_Chain, dict[int, StoredDraw]]:
    """Make the draws with these numbers, and store some. Those of the warmup are negative.

    A user's prior can call JAX, which must then compute as it does in the main process.
    """
    rng, latest = chain
    stored = {}
    # A sweep factorises only small matrices.
    with NUMPY.running(0), JAX.float64() if has_jax else nullcontext():
        for number in numbers:
            latest = sweep(rng, sampler, latest)
            if number >= 0 and number % thinning == 0:
                stored[number] = store_draw(rng, sampler, latest)
    return _Chain(rng, latest), stored


class Chains:
    """These are all the chains, with the draws that they have stored.

    Every other chain starts from the preliminary fit, and the others start with no effects. A mode
    that is hard to find then shows as disagreement.
    """

    def __init__(self, sampler: Sampler, n_chains: int, n_warmup: int, seed: int):
        self._sampler = sampler
        self._chains = [
            _Chain(rng, sampler.start(from_fit=index % 2 == 0))
            for index, rng in enumerate(np.random.default_rng(seed).spawn(n_chains))
        ]
        self._stored: list[dict[int, StoredDraw]] = [{} for _ in range(n_chains)]
        self._first_number = self._next_number = -n_warmup
        self._n_processes = 1

    def _blocks(self, n_draws: int) -> Iterator[range]:
        """Divide the remaining sweeps into blocks, of which the very first is short."""
        while (start := self._next_number) < n_draws:
            length = _N_TIMED_SWEEPS if start == self._first_number else _MAX_SWEEPS_AT_ONCE
            self._next_number = min(start + length, n_draws)
            yield range(start, self._next_number)

    def extend_to(self, n_draws: int, thinning: int, bar: tqdm) -> list[list[StoredDraw]]:
        """Make each chain this long, and give one in ``thinning`` of its draws."""
        for numbers in self._blocks(n_draws):
            start_time = time.perf_counter()
            results = joblib.Parallel(self._n_processes, max_nbytes=None, return_as="generator")(
                joblib.delayed(_advance)(
                    self._sampler, chain, numbers, thinning, "jax" in sys.modules
                )
                for chain in list(self._chains)
            )
            for index, (self._chains[index], stored) in enumerate(results):
                self._stored[index] |= stored
                bar.update(len(numbers))
            seconds_per_sweep = (time.perf_counter() - start_time) / len(numbers)
            if seconds_per_sweep * (n_draws - self._first_number) > MIN_SECONDS_FOR_PROCESSES:
                self._n_processes = min(len(self._chains), joblib.cpu_count())

        self._stored = [
            {number: draw for number, draw in stored.items() if number % thinning == 0}
            for stored in self._stored
        ]
        return [list(stored.values()) for stored in self._stored]
