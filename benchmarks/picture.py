"""Draw the README's picture of the true weights, beside those that sbmtl and the lasso estimate.

python benchmarks/picture.py docs/weights.png
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.linear_model import MultiTaskLassoCV

import sbmtl


def main(path: str) -> None:
    data = sbmtl.datasets.simulate(60, 70, 5, n_active=8, r_squared=0.7)
    weights = {
        "truth": data.coef,
        "sbmtl": sbmtl.SparseMultiTaskRegressor().fit(data.X, data.Y).coef_,
        "cross-validated\nmulti-task lasso": MultiTaskLassoCV().fit(data.X, data.Y).coef_,
    }
    figure = Figure(figsize=(10, 2.5), layout="constrained")
    panels = figure.subplots(len(weights))
    for panel, (name, coef) in zip(panels, weights.items(), strict=True):
        sbmtl.plots.plot_hinton(coef, ax=panel, largest=np.abs(data.coef).max())
        panel.set(xticks=[], yticks=[])
        error = data.signal_error(data.X_test @ coef.T)
        label = f"{name}\nerror {error:.2f}" if error > 0 else name
        panel.set_ylabel(label, rotation=0, ha="right", va="center")
    panels[-1].set_xlabel("weights of 70 features in 5 tasks, from 60 simulated rows")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main(sys.argv[1])
