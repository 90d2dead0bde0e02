"""A saved model: one netCDF file, with no pickle.

The ``posterior`` group holds draws for ArviZ, and the ``sbmtl`` group the document that is read.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..posterior.fit import Fit
from ..posterior.weights import SampledWeights
from ..writing import File, write_whole
from . import format1, format2, format3, format4
from .document import checksum, pack, unpack
from .writer import FORMAT_VERSION, to_record

if TYPE_CHECKING:
    import xarray as xr

_READERS = {1: format1.READERS, 2: format2.READERS, 3: format3.READERS, 4: format4.READERS}
_SHOWN_DRAWS, _SHOWN_FLOATS = 400, 400_000


def _shown_draws(fit: Fit) -> "xr.DataTree":
    from ..posterior.arviz import means_datatree, to_datatree  # loads xarray

    draws = None
    if fit.scales is None:
        return means_datatree(fit)
    if not isinstance(fit.weights, SampledWeights):
        n_weights = len(fit.preprocessing.x_mean) * len(fit.preprocessing.y_mean)
        floats = _SHOWN_FLOATS // (1 if fit.chains is None else 8)  # sparse draws keep a file small
        draws = int(np.clip(floats // n_weights, 4, _SHOWN_DRAWS)) // 4 * 4
    return to_datatree(fit, fit.model, X=None, Y=None, draws=draws, seed=0)


def write(fit: Fit, path: File) -> None:
    import xarray as xr

    arrays, tree = pack(fit, to_record), _shown_draws(fit)
    variables = {name: (f"{name}_index", values) for name, values in arrays.items()}
    tree["sbmtl"] = xr.Dataset(variables, attrs={"sha256": checksum(arrays)})
    tree.attrs = {"format": "sbmtl", "format_version": FORMAT_VERSION}
    write_whole(path, tree.to_netcdf(engine="h5netcdf"))  # HDF5 crashes if a write of its own fails


def read(path: File) -> Fit:
    import h5py

    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no model file {path}.")
    try:
        with open(path, "rb") as raw, h5py.File(raw, "r") as file:  # by name, HDF5 would lock it
            version = int(np.ravel(file.attrs["format_version"])[0])
            if version <= FORMAT_VERSION:
                group = file["sbmtl"]
                arrays = {name: group[name][()] for name in group if not name.endswith("_index")}
                if np.asarray(group.attrs["sha256"]).astype(str) != checksum(arrays):
                    raise ValueError("its checksum does not match")
                return unpack(arrays, _READERS[version])
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"{path} is damaged, or is not a model saved by sbmtl ({error})."
        ) from error
    raise ValueError(
        f"{path} has format version {version}, which is newer than the version "
        f"{FORMAT_VERSION} that this release reads. Upgrade sbmtl."
    )
