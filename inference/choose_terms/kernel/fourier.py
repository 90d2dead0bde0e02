"""This module turns a Matérn kernel into columns: the principal components of Fourier features."""

import numpy as np
from scipy.linalg import eigh
from scipy.stats import chi2

from ...data.kernels import FourierColumns, cosines_and_sines

_N_FREQUENCIES = 4000
# The principal components are those of up to this many rows.
MAX_ROWS = 2000
# A component is kept if the kernel gives it this proportion of the variance that noise gives it...
_MIN_SIGNAL_TO_NOISE = 0.05
# ...but the number of columns is held between these limits.
_COLUMN_LIMITS = (10, 800)
# Below this proportion of the largest, an eigenvalue is lost in the rounding of single precision.
_MIN_RELATIVE_EIGENVALUE = 1e-7


def _spectrum(n_inputs: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw frequencies, (inputs, K), for unit length scales, and give their amplitudes, (K,).

    A Matérn-3/2 kernel has the frequencies n/√(u/3), for a normal vector n and u ~ χ²₃. Here u is
    its quantile at q², for evenly spaced q, which spends more of them on fine detail. The squared
    amplitudes 2q/K make up for that.
    """
    q = (np.arange(_N_FREQUENCIES) + 0.5) / _N_FREQUENCIES
    normal = np.random.default_rng(0).normal(size=(n_inputs, _N_FREQUENCIES))
    return normal / np.sqrt(chi2.ppf(q**2, 3) / 3), np.sqrt(2 * q / _N_FREQUENCIES)


def fourier_columns(
    z: np.ndarray, inverse_scales: np.ndarray, signal_to_noise: float
) -> tuple[FourierColumns, np.ndarray]:
    """Give the leading columns of a kernel, and their values at these rows of its inputs.

    ``signal_to_noise`` is the kernel's variance over that of the noise, times the number of rows
    in the data. If the rows have the Fourier features Φ, and ΦΦᵀ = UΛUᵀ, the columns have the
    basis ΦᵀUΛ^(−1/2). It is orthonormal, so independent weights give the kernel's leading part.
    """
    frequencies, amplitudes = _spectrum(len(inverse_scales))
    frequencies *= inverse_scales[:, None]
    amplitudes = np.tile(amplitudes, 2).astype(np.float32)
    waves = cosines_and_sines((np.nan_to_num(z) @ frequencies).astype(np.float32)) * amplitudes

    values, vectors = eigh(waves @ waves.T, driver="evd", overwrite_a=True, check_finite=False)
    values, vectors = values[::-1], vectors[:, ::-1]
    n_useful = np.count_nonzero(signal_to_noise * values / len(z) > _MIN_SIGNAL_TO_NOISE)
    n_accurate = np.count_nonzero(values > _MIN_RELATIVE_EIGENVALUE * values[0])
    kept = slice(min(np.clip(n_useful, *_COLUMN_LIMITS), n_accurate))
    roots = np.sqrt(values[kept])

    basis = amplitudes[:, None] * (waves.T @ (vectors[:, kept] / roots))
    proportion = float(values[kept].sum()) / len(z)
    columns = FourierColumns(frequencies, basis.astype(float), None, 1.0, proportion)
    return columns, (vectors[:, kept] * roots).astype(float)


def divided(columns: FourierColumns, divisor: float) -> FourierColumns:
    """Divide the columns by a number."""
    assert columns.variance is not None
    return columns._replace(basis=columns.basis / divisor, variance=columns.variance / divisor**2)
