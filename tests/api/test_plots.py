"""The pictures of a posterior."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from helpers import fit, small_problem
from numpy.testing import assert_allclose

from sbmtl import plots

NAME_WITH_BAD_TEX = "=1+1 <script>$x^$"


def row_labels(figure):
    return {label.get_text() for label in figure.axes[0].get_yticklabels()}


def test_plots_label_rows_with_the_users_names():
    X, Y, _ = small_problem()
    features = pd.DataFrame(X, columns=[NAME_WITH_BAD_TEX, *"bcdef"])
    posteriors = {method: fit(method, features, Y) for method in ("vi", "ep")}

    gamma_figure = plots.plot_gamma(posteriors)
    assert gamma_figure.axes[0].get_xscale() == "log"
    assert row_labels(gamma_figure) == {NAME_WITH_BAD_TEX.replace("$", r"\$"), *"bcdef"}

    weights_figure = plots.plot_weights(posteriors, features=["b"])
    assert row_labels(weights_figure) == {"b"}
    assert [ax.get_title() for ax in weights_figure.axes] == ["y0", "y1", "y2"]

    hinton_ax = plots.plot_hinton(posteriors["vi"])
    squares = hinton_ax.collections[0].get_paths()
    areas = np.array([np.ptp(square.vertices[:, 0]) ** 2 for square in squares])
    sizes = np.abs(posteriors["vi"].coef).ravel()
    assert_allclose(areas / areas.max(), sizes / sizes.max())

    for figure in (gamma_figure, weights_figure, hinton_ax.figure):
        figure.canvas.draw()
    plt.close("all")


def test_long_names_that_differ_only_in_the_middle_are_told_apart():
    names = [f"Concentration of metabolite {number} in plasma (mg/L)" for number in range(12)]
    ax = plots.plot_hinton(pd.DataFrame(np.ones((1, 12)), columns=names))
    for number, label in enumerate(ax.get_xticklabels()):
        assert f" {number} " in label.get_text()
        assert len(label.get_text()) <= 28
    plt.close("all")
