"""This module makes the x axis of a picture into a genome."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .._labels import plain_labels
from ..inference.posterior.schema import Variants

# Names that are closer than this share of the genome would run into each other.
_MIN_SHARE_BETWEEN_NAMES = 0.028


def lay_out_genome(ax: Axes, variants: Variants) -> np.ndarray:
    """Lay the chromosomes end to end along the x axis, and give each variant's position on it.

    The chromosomes are named where there is room, and every second one is shaded.
    """
    chromosome_of_variant, names = pd.factorize(np.array(variants.chromosomes, dtype=object))
    lengths = np.zeros(len(names))
    np.maximum.at(lengths, chromosome_of_variant, variants.positions + 1)
    starts = lengths.cumsum() - lengths
    for start, length in zip(starts[1::2], lengths[1::2], strict=True):
        ax.axvspan(start, start + length, color="0.95", zorder=0)

    centres = starts + lengths / 2
    named = [0]
    for chromosome in range(1, len(names)):
        if centres[chromosome] - centres[named[-1]] >= _MIN_SHARE_BETWEEN_NAMES * lengths.sum():
            named.append(chromosome)
    ax.set_xticks(centres[named], plain_labels(names[named]), fontsize=8)
    ax.set(xlabel="chromosome", xlim=(0, lengths.sum()))
    return starts[chromosome_of_variant] + variants.positions
