"""Saved models: one netCDF file, with no pickle.

The ``posterior`` group holds draws for ArviZ. The ``sbmtl`` group holds what :func:`load` reads:
``document``, a JSON tree of tagged records, and the arrays that it refers to by name.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from scipy import sparse

from ...models import priors
from ...models._model import Model
from .._data.encoding import Encoding
from .._data.preprocessing import Preprocessing
from .._numerics.solver import Covariance
from .._posterior import Estimates, Posterior
from .._results.arviz import means_datatree
from .._results.scales import GridScales, SampledScales, VariationalScales
from .._results.weights import GaussianWeights, MeanWeights, SampledWeights
from .._vi.factors import QGamma, QLatent, QLoadings, QOmega

FORMAT_VERSION = 1
_SHOWN_DRAWS, _SHOWN_FLOATS = 400, 400_000

# Tags and field names are part of the format: a change needs a new version and a migration.
_RECORDS: dict[str, Any] = {
    "posterior": Posterior,
    "estimates": Estimates,
    "model": Model,
    "encoding": Encoding,
    "preprocessing": Preprocessing,
    "gaussian_weights": GaussianWeights,
    "sampled_weights": SampledWeights,
    "mean_weights": MeanWeights,
    "covariance": Covariance,
    "variational_scales": VariationalScales,
    "grid_scales": GridScales,
    "sampled_scales": SampledScales,
    "q_gamma": QGamma,
    "q_latent": QLatent,
    "q_loadings": QLoadings,
    "q_omega": QOmega,
    "student_t": priors.StudentT,
    "ard": priors.ARD,
    "variance_gamma": priors.VarianceGamma,
    "laplace": priors.Laplace,
    "group_lasso": priors.GroupLasso,
    "normal_inverse_gaussian": priors.NormalInverseGaussian,
    "gig": priors.GIG,
    "inverse_wishart": priors.InverseWishart,
    "described_prior": priors._Described,
}
_TAGS = {record: tag for tag, record in _RECORDS.items()}


def check_destination(path: Path) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if path.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder.")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a temporary path that takes the place of ``path`` only once it is whole."""
    check_destination(path := Path(path))
    if path.exists() and not path.is_file():  # a device or a pipe cannot be replaced
        yield path
        return
    path = path.resolve()
    draft = path.with_name(f".sbmtl-{secrets.token_hex(6)}.part")
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _pack(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, priors.Prior) and type(value) not in _TAGS:
        value = priors._Described(description=repr(value))
    if type(value) in _TAGS:
        names = getattr(value, "_fields", None) or [f.name for f in dataclasses.fields(value)]
        return {
            "type": _TAGS[type(value)],
            "fields": {n: _pack(getattr(value, n), arrays) for n in names},
        }
    if sparse.issparse(value):
        parts = (value.data, value.indices, value.indptr), value.shape
        return {"type": "sparse", "parts": _pack(parts, arrays)}
    if isinstance(value, np.ndarray):
        name = f"array_{len(arrays)}"
        order: Any = "F" if value.flags.fnc else "C"  # BLAS rounds differently in each
        arrays[name] = value.ravel(order).astype(np.int8 if value.dtype == bool else value.dtype)
        layout = {"shape": value.shape, "dtype": value.dtype.name, "order": order}
        return {"type": "array", "name": name, **layout}
    if isinstance(value, dict):
        return {"type": "mapping", "items": {k: _pack(v, arrays) for k, v in value.items()}}
    if isinstance(value, tuple):
        return [_pack(item, arrays) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, str | int | float | None) else str(value)


def _unpack(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(node, list):
        return tuple(_unpack(item, arrays) for item in node)
    if not isinstance(node, dict):
        return node
    match node["type"]:
        case "array":
            flat = arrays[node["name"]].astype(node["dtype"])
            return flat.reshape(node["shape"], order=node["order"])
        case "sparse":
            return sparse.csr_array(*_unpack(node["parts"], arrays))
        case "mapping":
            return {key: _unpack(item, arrays) for key, item in node["items"].items()}
    return _RECORDS[node["type"]](**{n: _unpack(v, arrays) for n, v in node["fields"].items()})


def _checksum(arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(arrays[name].astype(arrays[name].dtype.newbyteorder("<")).tobytes())
    return digest.hexdigest()


def _shown_draws(posterior: Posterior) -> xr.DataTree:
    if isinstance(posterior._weights, MeanWeights):
        return means_datatree(posterior)
    if isinstance(posterior._weights, SampledWeights):
        return posterior.to_arviz()
    per_chain = np.clip(_SHOWN_FLOATS // posterior.coef.size, 4, _SHOWN_DRAWS) // 4
    return posterior.to_arviz(draws=4 * int(per_chain))


def save(posterior: Posterior, path: str | os.PathLike[str]) -> None:
    arrays: dict[str, np.ndarray] = {}
    document = json.dumps(_pack(posterior, arrays))
    arrays["document"] = np.frombuffer(document.encode("ascii"), np.uint8)
    tree = _shown_draws(posterior)
    variables = {name: (f"{name}_index", values) for name, values in arrays.items()}
    tree["sbmtl"] = xr.Dataset(variables, attrs={"sha256": _checksum(arrays)})
    tree.attrs = {"format": "sbmtl", "format_version": FORMAT_VERSION}
    with replacing(path) as draft:
        tree.to_netcdf(draft, engine="h5netcdf")


def load(path: str | os.PathLike[str]) -> Posterior:
    """Read a posterior written by :meth:`Posterior.save`. No code in the file is run."""
    import h5py

    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no model file {path}.")
    try:
        with h5py.File(path, "r") as file:
            version = int(np.ravel(file.attrs["format_version"])[0])
            if version <= FORMAT_VERSION:
                group = file["sbmtl"]
                arrays = {name: group[name][()] for name in group if not name.endswith("_index")}
                if group.attrs["sha256"] != _checksum(arrays):
                    raise ValueError("its checksum does not match")
                return _unpack(json.loads(arrays["document"].tobytes()), arrays)
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise ValueError(
            f"{path} is damaged, or is not a model saved by sbmtl ({error})."
        ) from error
    raise ValueError(
        f"{path} has format version {version}, which is newer than the version "
        f"{FORMAT_VERSION} that this release reads. Upgrade sbmtl."
    )
