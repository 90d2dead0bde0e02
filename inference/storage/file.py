"""Writing and reading a saved model, which is one netCDF file with no pickle.

The group ``sbmtl`` holds the document that is read back. The group ``posterior`` holds a few draws,
so that ArviZ can open the file too.
"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...models._likelihoods.classes import OneAgainstRest
from ..posterior.fit import Fit
from ..posterior.scales import GridScales
from ..posterior.weights import SampledWeights
from ..writing import File, write_whole
from . import format1, format2, format3, format4
from .document import Arrays, checksum, pack, unpack
from .writer import FORMAT_VERSION, to_record, without_code

if TYPE_CHECKING:
    import xarray as xr

_READERS = {1: format1.READERS, 2: format2.READERS, 3: format3.READERS, 4: format4.READERS}

# Before this format, each class was fitted as a label of its own.
_FIRST_MULTINOMIAL_FORMAT = 4

# The draws for ArviZ are limited in number, and in the total of the weights that they hold.
_MAX_DRAWS = 400
_MAX_DRAWN_WEIGHTS = 400_000
# The Gibbs sampler's own draws are sparse, and its file would otherwise be mostly these.
_MAX_DRAWN_WEIGHTS_OF_SAMPLER = 50_000
_N_CHAINS = 4


def _draws_for_arviz(fit: Fit) -> "xr.DataTree":
    """Give all of NUTS's draws, a few from any other method, or the means if that is all.

    A screened fit has so many features that its file too has only the means.
    """
    from ..posterior.arviz import means_datatree, to_datatree  # loads xarray

    is_screened = isinstance(fit.scales, GridScales) and fit.scales.groups is not None
    if fit.scales is None or is_screened:
        return means_datatree(fit)
    n_draws = None
    if not isinstance(fit.weights, SampledWeights):
        n_weights = len(fit.preprocessing.x_mean) * len(fit.preprocessing.y_mean)
        limit = _MAX_DRAWN_WEIGHTS if fit.chains is None else _MAX_DRAWN_WEIGHTS_OF_SAMPLER
        affordable = int(np.clip(limit // n_weights, _N_CHAINS, _MAX_DRAWS))
        n_draws = affordable - affordable % _N_CHAINS
    return to_datatree(fit, fit.model, X=None, Y=None, draws=n_draws, seed=0)


def write(fit: Fit, path: File) -> None:
    """Save a fit in the newest format."""
    import xarray as xr

    arrays = pack(without_code(fit), to_record)
    variables = {name: (f"{name}_index", values) for name, values in arrays.items()}
    tree = _draws_for_arviz(fit)
    tree["sbmtl"] = xr.Dataset(variables, attrs={"sha256": checksum(arrays)})
    tree.attrs = {"format": "sbmtl", "format_version": FORMAT_VERSION}
    # The file is built in memory, because HDF5 crashes if a write of its own fails.
    write_whole(path, tree.to_netcdf(engine="h5netcdf"))


def _checked_arrays(group: Any) -> Arrays:
    """Read the arrays of an HDF5 group, and check that they are as they were written."""
    arrays = {name: group[name][()] for name in group if not name.endswith("_index")}
    if np.asarray(group.attrs["sha256"]).astype(str) != checksum(arrays):
        raise ValueError("its checksum does not match")
    return arrays


def _with_separate_classes(fit: Fit) -> Fit:
    """Give each categorical target the likelihood under which an earlier release fitted it."""
    encoding = fit.preprocessing.encoding
    likelihoods = tuple(
        OneAgainstRest() if likelihood._is_multinomial else likelihood
        for likelihood in encoding.declared_likelihoods
    )
    encoding = dataclasses.replace(encoding, declared_likelihoods=likelihoods)
    return fit.with_preprocessing(encoding=encoding)


def read(path: File) -> Fit:
    """Load a fit that this release or any earlier one has saved."""
    import h5py

    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no model file {path}.")
    try:
        # HDF5 would lock a file that it opened by name.
        with open(path, "rb") as stream, h5py.File(stream, "r") as file:
            version = int(np.ravel(file.attrs["format_version"])[0])
            if version <= FORMAT_VERSION:
                fit = unpack(_checked_arrays(file["sbmtl"]), _READERS[version])
                return fit if version >= _FIRST_MULTINOMIAL_FORMAT else _with_separate_classes(fit)
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"{path} is damaged, or is not a model saved by sbmtl ({error})."
        ) from error
    raise ValueError(
        f"{path} has format version {version}, which is newer than the version "
        f"{FORMAT_VERSION} that this release reads. Upgrade sbmtl."
    )
