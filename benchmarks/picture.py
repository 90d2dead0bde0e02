"""The README's picture: python benchmarks/picture.py docs/weights.png"""

import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.linear_model import MultiTaskLassoCV

import sbmtl

data = sbmtl.datasets.simulate(60, 70, 5, 8, r_squared=0.7)
weights = {
    "truth": data.coef,
    "sbmtl": sbmtl.SparseMultiTaskRegressor().fit(data.X, data.Y).coef_,
    "cross-validated\nmulti-task lasso": MultiTaskLassoCV().fit(data.X, data.Y).coef_,
}
figure = Figure(figsize=(10, 2.5), layout="constrained")
for ax, (name, coef) in zip(figure.subplots(3), weights.items(), strict=True):
    sbmtl.plots.plot_hinton(coef, ax=ax, largest=np.abs(data.coef).max()).set(xticks=[], yticks=[])
    error = data.signal_error(data.X_test @ coef.T)
    ax.set_ylabel(name + f"\nerror {error:.2f}" * (error > 0), rotation=0, ha="right", va="center")
ax.set_xlabel("weights of 70 features in 5 tasks, from 60 simulated rows")
figure.savefig(sys.argv[1], dpi=100)
