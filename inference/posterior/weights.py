"""The forms in which a posterior holds W, in internal coordinates (see ``Preprocessing``)."""

import dataclasses
import functools
import math
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse

from ...models._arrays import Array, times_blocks
from ..data.regression import Intercepts
from ..data.rows import row_slices
from ..memory import require_memory
from ..numerics.backend import map_arrays
from ..numerics.linalg import block_diagonal, times_sparse
from ..numerics.solver import Covariance

type Rows = np.ndarray | sparse.csr_array

_CHAINS = 4
_DEFAULT_DRAWS = 2000
"""As many as NUTS makes by default, so that ArviZ can overlay the two."""
_DEFAULT_FLOATS = 25_000_000


class Weights(Protocol):
    @property
    def mean(self) -> np.ndarray:
        """(P, D + 1)."""

    @property
    def n_components(self) -> int: ...

    def variances(self) -> np.ndarray:
        """Of each weight, (P, D + 1)."""

    def components(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """W·x as an equal mixture of normals: means and variances, (components, rows, P)."""

    def between_tasks(self, rows: np.ndarray) -> np.ndarray:
        """Cov(W·x), (rows, P, P), of which only the correlations need be right."""

    def draw(self, rng: np.random.Generator, n_draws: int | None) -> np.ndarray:
        """Joint draws, (chain, draw, P, D + 1); by default as many as suit this form."""


class Correction(NamedTuple):
    """Directions in which one task's variance is not that of the factored form.

    They are orthonormal in the task's *coordinates*: along some axes of B and then the intercepts,
    each in units of its standard deviation.
    """

    axes: np.ndarray  # (A,)
    tasks: np.ndarray  # (R,)
    ratios: np.ndarray  # of the true variance to the factored one, (R,)
    directions: np.ndarray  # (R, A + covariates + 1)


def shape_of_draws(
    mean: np.ndarray, n_draws: int | None, chains: tuple[int, int] | None = None
) -> tuple[int, ...]:
    """(chain, draw, P, D + 1), within the number and length of a sampler's ``chains``."""
    if n_draws is None:
        most = _DEFAULT_DRAWS if chains is None else math.prod(chains)
        n_draws = min(most, _CHAINS * max(1, _DEFAULT_FLOATS // _CHAINS // mean.size))
    n_chains, longest = chains or (_CHAINS if n_draws % _CHAINS == 0 else 1, n_draws)
    shape = n_chains, min(math.ceil(n_draws / n_chains), longest), *mean.shape
    require_memory(4 * math.prod(shape), f"{n_draws:,} draws of W", "Ask for fewer.")
    return shape


def _along(rows: Rows, axes: Array) -> np.ndarray:
    """rows·axesᵀ."""
    axes = np.asarray(axes)
    return rows @ axes.T if isinstance(rows, np.ndarray) else times_sparse(axes, rows.T).T


@dataclasses.dataclass(frozen=True, eq=False)
class GaussianWeights:
    """A Gaussian in factored form, from VI or EP."""

    mean: np.ndarray
    covariance: Covariance  # of the shrunk columns
    intercept_variance: np.ndarray  # (P, covariates + 1)
    correction: Correction | None = None

    n_components = 1

    @classmethod
    def of(
        cls, mean: Array, covariance: Covariance, intercepts: Intercepts, n_rows: int
    ) -> "GaussianWeights":
        """Bring a solution to the host, keeping no more axes than there were rows."""
        covariance = map_arrays(lambda part: np.asarray(part, float), covariance)
        if n_rows < len(covariance.spectrum):
            spectrum = covariance.spectrum[-n_rows:]
            basis = covariance.basis[-n_rows:] * np.sqrt(spectrum)[:, None]
            covariance = covariance._replace(spectrum=spectrum, basis=basis)
        return cls(np.hstack([mean, intercepts.mean]), covariance, np.array(intercepts.variance))

    def split(self, rows: Rows) -> tuple[Rows, Rows]:
        """The shrunk columns times L, and the rest."""
        n_shrunk, roots = self.covariance.basis.shape[1], self.covariance.roots
        shrunk, rest = rows[:, :n_shrunk], rows[:, n_shrunk:]
        if isinstance(shrunk, np.ndarray):
            return np.asarray(times_blocks(shrunk, roots)), rest
        return shrunk @ block_diagonal(roots), rest

    def rotated_variance(self, white: Rows) -> np.ndarray:
        alpha, beta = self.covariance.gains()
        by_axes = _along(white, self.covariance.basis) ** 2 @ beta.T
        return np.maximum(by_axes + np.outer((white**2).sum(1), alpha), 0)

    def coordinate_std(self, correction: Correction) -> np.ndarray:
        """Of the task of each direction, (R, A + covariates + 1)."""
        by_axis = (
            self.covariance.task_basis**2 @ self.covariance.axis_variances()[:, correction.axes]
        )
        return np.sqrt(np.hstack([by_axis, self.intercept_variance]))[correction.tasks]

    def variance(self, rows: Rows) -> np.ndarray:
        """Var(W·x), (n, P)."""
        white, intercepts = self.split(rows)
        variance = self.rotated_variance(white) @ (self.covariance.task_basis**2).T
        variance += intercepts**2 @ self.intercept_variance.T
        if (correction := self.correction) is None:
            return variance
        along = _along(white, self.covariance.unit_axes(correction.axes))
        along = np.hstack([along, intercepts @ np.eye(intercepts.shape[1])])
        loadings = correction.directions * self.coordinate_std(correction)
        for p in np.unique(correction.tasks):
            own = correction.tasks == p
            variance[:, p] += (along @ loadings[own].T) ** 2 @ (correction.ratios[own] - 1)
        return np.maximum(variance, 0)

    def variances(self) -> np.ndarray:
        identity = sparse.eye_array(width := self.mean.shape[1], format="csr")
        pieces = row_slices(width, len(self.covariance.spectrum))
        return np.vstack([self.variance(identity[rows]) for rows in pieces]).T

    def between_tasks(self, rows: np.ndarray) -> np.ndarray:
        (white, intercepts), basis = self.split(rows), self.covariance.task_basis
        of_intercepts = (intercepts**2 @ self.intercept_variance.T)[:, None] * np.eye(len(basis))
        return basis * self.rotated_variance(white)[:, None] @ basis.T + of_intercepts

    def _stretch(self, shifts: np.ndarray, correction: Correction) -> None:
        """Give draws of δW L⁻ᵀ and the intercepts, (draws, P, D + 1), their corrected variances."""
        unit, std = self.covariance.unit_axes(correction.axes), self.coordinate_std(correction)
        n_axes, n_shrunk = unit.shape
        for p in np.unique(correction.tasks):
            own = correction.tasks == p
            white, intercepts = np.split(shifts[:, p], [n_shrunk], axis=1)
            directions = correction.directions[own]
            scores = np.hstack([white @ unit.T, intercepts]) @ (directions / std[own]).T
            moves = scores * (correction.ratios[own] ** 0.5 - 1) @ (directions * std[own])
            shifts[:, p] += np.hstack([moves[:, :n_axes] @ unit, moves[:, n_axes:]])

    def components(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (rows @ self.mean.T)[None], self.variance(rows)[None]

    def draw(self, rng: np.random.Generator, n_draws: int | None) -> np.ndarray:
        n_shrunk, root = self.covariance.basis.shape[1], block_diagonal(self.covariance.roots)
        noise = rng.normal(size=shape_of_draws(self.mean, n_draws))
        noise[..., n_shrunk:] *= np.sqrt(self.intercept_variance)
        for chain in noise:
            chain[..., :n_shrunk] = self.covariance.color(chain[..., :n_shrunk])
            if self.correction is not None:
                self._stretch(chain, self.correction)
            white = chain[..., :n_shrunk]
            chain[..., :n_shrunk] = (white.reshape(-1, n_shrunk) @ root.T).reshape(white.shape)
        return self.mean + noise


def _covariance_of_draws(fits: np.ndarray) -> np.ndarray:
    """(draws, rows, P) to (rows, P, P)."""
    shifts = (fits - fits.mean(0)).transpose(1, 0, 2)
    return shifts.mT @ shifts / len(fits)


@dataclasses.dataclass(frozen=True, eq=False)
class SampledWeights:
    """A sampler's draws."""

    draws: np.ndarray  # (chain, draw, P, D + 1)

    @property
    def n_components(self) -> int:
        return self.draws.shape[0] * self.draws.shape[1]

    @functools.cached_property
    def mean(self) -> np.ndarray:
        return self.draws.mean((0, 1))

    def variances(self) -> np.ndarray:
        return self.draws.var((0, 1))

    def draws_of(self, functionals: sparse.csr_array) -> np.ndarray:
        """(chain · draw, P, functionals)."""
        used = np.unique(functionals.indices)
        flat = self.draws[..., used].reshape(self.n_components * self.draws.shape[2], len(used))
        return (flat @ functionals[:, used].T).reshape(self.n_components, self.draws.shape[2], -1)

    def components(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        flat = self.draws.reshape(self.n_components, *self.draws.shape[2:])
        return rows @ flat.mT, np.zeros((1, 1, flat.shape[1]))

    def between_tasks(self, rows: np.ndarray) -> np.ndarray:
        return _covariance_of_draws(self.components(rows)[0])

    def draw(self, rng: np.random.Generator, n_draws: int | None) -> np.ndarray:
        """The first of each chain."""
        if n_draws is None:
            return self.draws
        return self.draws[:, : math.ceil(n_draws / len(self.draws))]


@dataclasses.dataclass(frozen=True, eq=False)
class SparseWeights:
    """A sampler's draws, in which most weights are exactly zero."""

    matrix: sparse.csr_array  # (chain · draw · P, D + 1)
    n_chains: int
    n_draws: int  # in each

    @property
    def n_components(self) -> int:
        return self.n_chains * self.n_draws

    @property
    def n_tasks(self) -> int:
        return self.matrix.shape[0] // self.n_components

    def _rows(self, chain: int, draws: slice) -> sparse.csr_array:
        start, stop, _ = draws.indices(self.n_draws)
        first = chain * self.n_draws
        return self.matrix[(first + start) * self.n_tasks : (first + stop) * self.n_tasks]

    def mean_of(self, chain: int, draws: slice) -> np.ndarray:
        rows = self._rows(chain, draws)
        n_draws = rows.shape[0] // self.n_tasks
        adding = sparse.csr_array(sparse.eye_array(self.n_tasks))[
            :, np.tile(range(self.n_tasks), n_draws)
        ]
        return (adding @ rows).toarray() / n_draws

    @functools.cached_property
    def mean(self) -> np.ndarray:
        return np.mean([self.mean_of(chain, slice(None)) for chain in range(self.n_chains)], axis=0)

    def variances(self) -> np.ndarray:
        return np.maximum(dataclasses.replace(self, matrix=self.matrix**2).mean - self.mean**2, 0)

    def draws_of(self, functionals: sparse.csr_array) -> np.ndarray:
        """(chain · draw, P, functionals)."""
        return (self.matrix @ functionals.T).toarray().reshape(self.n_components, self.n_tasks, -1)

    def components(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        fits = (self.matrix @ rows.T).reshape(self.n_components, self.n_tasks, len(rows))
        return fits.mT, np.zeros((1, 1, self.n_tasks))

    def between_tasks(self, rows: np.ndarray) -> np.ndarray:
        return _covariance_of_draws(self.components(rows)[0])

    def draw(self, rng: np.random.Generator, n_draws: int | None) -> np.ndarray:
        """The first of each chain."""
        shape = shape_of_draws(self.mean, n_draws, (self.n_chains, self.n_draws))
        chains = [self._rows(chain, slice(shape[1])).toarray() for chain in range(self.n_chains)]
        return np.reshape(chains, shape)


Drawn = SampledWeights | SparseWeights


@dataclasses.dataclass(frozen=True, eq=False)
class IndependentWeights:
    """A normal for each weight. Their covariances, which come from XᵀX, are left out.

    Predictions keep two kinds of covariance. A task's weights can all be too large or too small by
    one factor, which with nearly separable labels is most of their uncertainty. And a weight adds
    uncertainty by the feature's distance from where the task was measured.
    """

    mean: np.ndarray
    variance: np.ndarray  # (P, D + 1)
    factor: np.ndarray  # by which those covariances change the variance of a typical fit, (P,)
    chains: tuple[int, int] | None  # the number and length of a sampler's
    added_variance: np.ndarray | float = 0.0  # of every fit, for weights whose own is left out
    size_variance: np.ndarray | float = 0.0  # of the factor that a task's weights share, (P,)
    centers: np.ndarray | None = None  # where each weight adds no uncertainty, (P, D), if not at 0

    @property
    def n_components(self) -> int:
        """Those of the noise."""
        return math.prod(self.chains or ())

    def variances(self) -> np.ndarray:
        return self.variance

    def components(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = rows @ self.mean.T
        rest = (self.variance.T - self.size_variance * self.mean.T**2).clip(0)
        of_slopes, of_intercept = rows[:, :-1] ** 2 @ rest[:-1], rest[-1]
        if self.centers is not None:
            at_zero = (self.centers.T**2 * rest[:-1]).sum(0)
            of_slopes += at_zero - 2 * rows[:, :-1] @ (self.centers.T * rest[:-1])
            of_intercept = (of_intercept - at_zero).clip(0)
        variance = self.size_variance * mean**2 + self.factor * of_slopes.clip(0) + of_intercept
        return mean[None], (variance + self.added_variance)[None]

    def between_tasks(self, rows: np.ndarray) -> np.ndarray:
        return np.eye(len(self.mean))[None]

    def draw(self, rng: np.random.Generator, n_draws: int | None) -> np.ndarray:
        shape = shape_of_draws(self.mean, n_draws, self.chains)
        return rng.normal(self.mean, np.sqrt(self.variance), shape)


@dataclasses.dataclass(frozen=True, eq=False)
class MeanWeights:
    """Means alone, with one variance per task that stands for every row."""

    mean: np.ndarray
    typical_variance: np.ndarray

    n_components = 1

    def variances(self) -> np.ndarray:
        return np.zeros_like(self.mean)

    def components(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (rows @ self.mean.T)[None], self.typical_variance[None, None]

    def between_tasks(self, rows: np.ndarray) -> np.ndarray:
        return np.diag(self.typical_variance)[None]

    def draw(self, rng: np.random.Generator, n_draws: int | None) -> np.ndarray:
        raise ValueError("There is nothing to draw: this posterior holds means only.")
