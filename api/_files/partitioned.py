"""A folder of Parquet files as a data set that stays on disk."""

import pandas as pd

from sbmtl.inference._helpers.checks import listed
from sbmtl.inference._results.fit import Reading

from .dataset import Dataset, File, Names, read_groups, select
from .table import Table


def read_partitioned(
    path: File,
    targets: Names | None,
    *,
    id: str | None = None,
    ignore: Names = (),
    covariates: Names = (),
    binary: Names = (),
    groups: File | None = None,
) -> Dataset:
    """Parquet has types, so no cell is inspected: booleans, text and ``binary`` are the labels."""
    try:
        import dask.dataframe as dd
    except ImportError:
        raise ValueError('--dask needs the extra: pip install ".[dask]" in a clone.') from None
    frame = dd.read_parquet(path)
    if not len(frame.columns):
        raise ValueError(f"{path} holds no Parquet files.")
    table = Table(str(path), pd.DataFrame(0, [0], frame.columns))
    if not (names := select(table, targets, "--targets")):
        raise ValueError(
            f"Say with --targets which columns to predict: {listed(frame.columns, 10)}."
        )
    left_out = {*names, *select(table, id, "--id"), *select(table, ignore, "--ignore")}
    features = [name for name in frame.columns if name not in left_out]
    labels = select(table, binary, "--binary")
    labels = [name for name in names if name in labels or frame.dtypes[name].kind in "bO"]
    Y = frame[names].astype({name: float for name in names if name not in labels})
    notices = [
        f"Reading {path} in {frame.npartitions} partitions: {len(features)} feature columns."
    ]
    for kind, chosen in [("Binary", labels), ("Continuous", [n for n in names if n not in labels])]:
        notices += [f"{kind} targets: {listed(chosen, 20)}."] if chosen else []
    return Dataset(
        frame[features],
        Y,
        tuple("probit" if name in labels else "gaussian" for name in names),
        None if groups is None else read_groups(groups, table, features),
        tuple(select(table, covariates, "--covariates")),
        tuple(notices),
        Reading(id=id),
    )
