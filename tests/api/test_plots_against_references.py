"""Plots put true values, and the values of a reference fit, in the right places."""

from operator import attrgetter

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import fit, small_problem
from numpy.testing import assert_allclose

from sbmtl import plots, priors
from sbmtl.inference.posterior.summaries import method_std
from sbmtl.inference.public import fit_of

X, Y, W = small_problem(60, 4)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def marked_values(figure, marker, panel=0):
    """Give the x of each black point that has this marker, by the label of its row."""
    lines = figure.axes[panel].lines
    (line,) = (line for line in lines if (line.get_marker(), line.get_color()) == (marker, "black"))
    labels = figure.axes[0].get_yticklabels()
    label_of_y = {label.get_position()[1]: label.get_text() for label in labels}
    return {label_of_y[y]: x for x, y in line.get_xydata()}


def test_true_weights_are_matched_to_their_rows_by_name():
    posterior = fit("ep", X, Y)
    truth = pd.DataFrame(W, index=posterior.task_names, columns=posterior.feature_names)
    figure = plots.plot_weights(posterior, truth=truth.iloc[::-1, ::-1])
    assert marked_values(figure, "x", panel=2)["x1"] == W[2, 1]


def test_true_scales_are_marked_in_the_rows_of_their_groups():
    posterior = fit("ep", X, Y)
    figure = plots.plot_gamma(posterior, truth=W)
    standardized_weights = W[:, 1] * X[:, 1].std() / Y.std(0)
    assert marked_values(figure, "x")["x1"] == pytest.approx(np.mean(standardized_weights**2))

    # A true scale of zero is off the logarithmic axis, and its mark must not squeeze the plot.
    assert set(marked_values(figure, "<")) == {"x2", "x3"}
    figure.draw_without_rendering()
    assert figure.axes[0].get_position().width > 0.85

    with pytest.raises(ValueError, match="each of 4 groups"):
        plots.plot_gamma(posterior, truth=[1, 2])


def test_a_comparison_plots_the_fit_against_the_reference():
    posterior = fit("ep", X, Y)
    reference = fit("ep", X, Y, prior=priors.Laplace())
    figure = plots.plot_comparison(posterior, reference)
    # The plot is of the methods, before the selection widens any standard deviation.
    for ax, summary in zip(figure.axes, [attrgetter("coef"), method_std], strict=True):
        expected = [summary(fit_of(each)).ravel() for each in (reference, posterior)]
        assert_allclose(ax.collections[0].get_offsets().T, expected)
