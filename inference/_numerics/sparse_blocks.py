"""Block-diagonal matrices in SciPy's sparse form, for products with sparse rows."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from ...models._arrays import Array


def block_diagonal(blocks: Sequence[Array]) -> sparse.csr_array:
    """One matrix from (groups, size, size) arrays."""
    parts = [
        sparse.bsr_array(
            (block, np.arange(len(block)), np.arange(len(block) + 1)),
            shape=(len(block) * block.shape[1],) * 2,
        )
        for block in blocks
        if block.size
    ]
    return sparse.block_diag(parts, format="csr")
