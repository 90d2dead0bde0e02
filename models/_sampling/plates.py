"""This module runs a part of the program once for each member of a user's plates.

The program's statements take no batch dimensions, so a plate cannot simply broadcast them.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import primitives

from .._arrays import Array


class _OneMember(primitives.Messenger):
    """This NumPyro handler takes the sample sites out of the plates, and adds a suffix to each.

    It holds back the deterministic sites, and adds their values to ``derived``.
    """

    def __init__(self, plate_names: list[str], suffix: str, derived: dict[str, list[Array]]):
        self.plate_names = plate_names
        self.suffix = suffix
        self.derived = derived
        super().__init__()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "deterministic":
            self.derived[msg["name"]].append(msg["value"])
            msg["stop"] = True
        elif msg["type"] in ("sample", "plate"):
            msg["name"] += self.suffix
            msg["infer"] = {**msg.get("infer", {}), "block_plates": frozenset(self.plate_names)}


def for_each_member_of_plates(sample: Callable[[], Array]) -> Array:
    """Call ``sample`` for each member of the enclosing plates, and stack what it returns.

    The deterministic sites are stacked too. A sample site gets the member's position after its
    name, as in ``tau[2]``.
    """
    plates = [handler for handler in primitives._PYRO_STACK if isinstance(handler, numpyro.plate)]
    if not plates:
        return sample()
    shape = [1] * max(-plate.dim for plate in plates)
    for plate in plates:
        if plate.subsample_size != plate.size:
            raise ValueError(f"sample_W cannot be used in the subsampled plate {plate.name!r}.")
        shape[plate.dim] = plate.size

    def stacked(values: list[Array]) -> Array:
        return jnp.stack(values).reshape(*shape, *jnp.shape(values[0]))

    results = []
    derived: dict[str, list[Array]] = defaultdict(list)
    for position in np.ndindex(*shape):
        with _OneMember([plate.name for plate in plates], str(list(position)), derived):
            results.append(sample())
    for name, values in derived.items():
        numpyro.deterministic(name, stacked(values))
    return stacked(results)
