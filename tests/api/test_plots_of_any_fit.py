"""The pictures of γ and W show the right numbers, from any kind of fit, and fit on a page."""

import dataclasses

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import fit, linked_problem
from matplotlib.collections import LineCollection
from matplotlib.markers import CARETLEFTBASE, CARETRIGHTBASE
from matplotlib.offsetbox import AuxTransformBox, TextArea
from matplotlib.patches import StepPatch
from matplotlib.text import Annotation
from numpy.testing import assert_allclose
from scipy.stats import norm

import sbmtl
from sbmtl import plots
from sbmtl.inference.posterior.schema import Schema, Variants
from sbmtl.inference.public import fit_of

PICTURES = [
    plots.plot_shrinkage,
    plots.plot_gamma,
    plots.plot_weights,
    plots.plot_heatmap,
    plots.plot_hinton,
]

DATA = sbmtl.datasets.simulate(80, 150, 3, 3, r_squared=0.9, n_test=1, seed=1)
ACTIVE_NAMES = {f"x{feature}" for feature in np.flatnonzero(DATA.active)}

# The draws of the trees below are these quantiles of a normal, so their own quantiles are known.
Z = norm.ppf((np.arange(2000) + 0.5) / 2000)
MEANS = np.array([[0.0, 5.0, -0.5, 0.1], [0.0, -4.0, -3.0, 0.1]])
SCALES = np.array([1e-3, 10.0, 1.0, 0.1])


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def posterior():
    return fit("ep", DATA.X, DATA.Y)


def tree_of(coords=None, **variables):
    """Make a tree as a user's own program would give it, from (dimensions, draws) pairs."""
    in_chains = {
        name: (("chain", "draw", *dimensions), values.reshape(2, -1, *values.shape[1:]))
        for name, (dimensions, values) in variables.items()
    }
    return xr.DataTree.from_dict({"posterior": xr.Dataset(in_chains, coords)})


def own_tree(**coords):
    weights = MEANS + Z[:, None, None]
    gamma = np.exp(Z)[:, None] / SCALES
    return tree_of(coords, W=(("trait", "gene"), weights), gamma=(("gene",), gamma))


def row_names(figure):
    return [label.get_text() for label in figure.axes[0].get_yticklabels()]


def key_labels(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def intervals(ax):
    """Give the ends of the intervals that are drawn, (fits, the 95% and the 50%, rows, 2)."""
    _, *lines = (each for each in ax.collections if isinstance(each, LineCollection))
    ends = np.array([each.get_segments() for each in lines])[..., 0]
    return ends.reshape(-1, 2, *ends.shape[1:])


def points(ax, marker):
    return np.vstack([line.get_xydata() for line in ax.lines if line.get_marker() == marker])


def named_peaks(figure):
    names = figure.axes[0].findobj(Annotation)
    return {name.get_text(): name.xy for name in names}


def test_the_forest_of_weights_is_sorted_and_has_the_quantiles_of_the_draws():
    figure = plots.plot_weights(own_tree(gene=list("abcd"), trait=["s", "t"]), top=3)
    assert row_names(figure) == ["b", "c", "d"]
    assert [ax.get_title() for ax in figure.axes] == ["s", "t"]
    assert "the leading 3 of 4 features, in all 2 tasks" in figure.get_suptitle()
    assert key_labels(figure) == ["median", "50% interval", "95% interval"]
    half_widths = norm.ppf([[0.025, 0.975], [0.25, 0.75]])[:, None]
    for ax, means in zip(figure.axes, MEANS, strict=True):
        assert_allclose(intervals(ax)[0], means[1:, None] + half_widths, atol=0.01)


def test_the_forest_of_gamma_falls_back_on_what_a_tree_has():
    figure = plots.plot_gamma(own_tree(gene=list("abcd")))
    assert row_names(figure) == ["b", "c", "d", "a"]
    assert figure.axes[0].get_xlabel().startswith("γ")
    assert_allclose(points(figure.axes[0], "o")[:, 0], [0.1, 1, 10, 1000], rtol=1e-3)


def test_overlaid_fits_are_matched_by_name_or_else_by_position():
    named = own_tree(gene=list("abcd"), trait=["s", "t"])
    shuffled = named.isel(gene=[2, 0, 3, 1], trait=[1, 0])
    fits = {"unnamed": own_tree(), "named": named, "shuffled": shuffled}
    for figure in (plots.plot_weights(fits), plots.plot_gamma(fits)):
        assert row_names(figure) == ["b", "c", "d", "a"]
        assert key_labels(figure)[:3] == list(fits)
        first, *others = intervals(figure.axes[0])
        assert_allclose(others, [first, first])


@pytest.mark.parametrize("dimensions", [("feature", "outcome"), ("W_dim_0", "W_dim_1")])
def test_a_matrix_of_features_by_tasks_is_recognised(dimensions):
    variables = {"W": (dimensions, MEANS.T + Z[:, None, None]), "scale": ((), np.exp(Z))}
    if "feature" not in dimensions:
        variables["gamma"] = (("gamma_dim_0", "gamma_dim_1"), np.ones((len(Z), 4, 1)))
    figure = plots.plot_weights(tree_of(**variables))
    assert_allclose(points(figure.axes[1], "o")[:, 0], [-4, -3, 0.1, 0], atol=0.01)


def test_a_cell_of_the_heat_map_has_the_interval_the_mean_and_any_sure_sign():
    figure = plots.plot_heatmap(own_tree(), features=[0, 1, 2, 3], truth=2 * MEANS)
    fitted, true, _ = figure.axes
    for part, offset in zip(fitted.collections[:3], [-1.96, 0, 1.96], strict=True):
        centres = [path.vertices[:-1].mean(axis=0).round() for path in part.get_paths()]
        task, feature = np.array(centres, int).T
        assert_allclose(part.get_array(), MEANS[task, feature] + offset, atol=0.01)
    positive, negative = fitted.collections[-2:]
    assert positive.get_offsets().tolist() == [[0, 1]]
    assert negative.get_offsets().tolist() == [[1, 1], [1, 2]]
    assert true.get_title() == "truth"
    assert true.collections[1].norm.vmax == fitted.collections[1].norm.vmax == 10


def test_the_heat_map_is_not_sure_of_a_sign_that_the_summary_doubts():
    posterior = fit("vi", *linked_problem())
    figure = plots.plot_heatmap(posterior, features=["f0", "f1", "f2", "f9"])
    positive, negative = figure.axes[0].collections[-2:]
    assert positive.get_offsets().tolist() == [[2, 3]]
    assert negative.get_offsets().tolist() == []


def test_standardized_weights_are_those_of_standardised_data():
    X = DATA.X[:, DATA.active] * [1, 100, 0.01]
    posterior = fit("ep", X, DATA.Y)
    expected = posterior.coef * X.std(axis=0) / DATA.Y.std(axis=0)[:, None]
    own_run = tree_of(W=(("p", "d"), expected + 0.01 * Z[:, None, None]))
    fits = {"own run": own_run, "tree": posterior.to_arviz(), "posterior": posterior}
    figure = plots.plot_heatmap(
        fits, features=posterior.feature_names, truth=posterior.coef, standardized=True
    )
    for ax in figure.axes[:4]:
        assert_allclose(ax.collections[1].get_array(), expected.ravel(), atol=0.01)


def test_what_is_below_detection_is_shaded_and_has_no_median_at_the_axis_end():
    information = np.array([100.0, 400.0, 100.0])
    scale = np.column_stack([np.exp(Z), np.exp(10 * Z - 30), np.zeros(len(Z))])
    shrinkage = 1 / (1 + information * scale)
    slab = np.ones_like(scale)
    gamma = np.divide(2, scale, out=slab, where=scale > 0)
    tree = tree_of(scale=(("g",), scale), shrinkage=(("g",), shrinkage), gamma=(("g",), gamma))

    limits = 1 / (99 * information[:2])
    for variable, arrowhead, expected in [
        ("scale", CARETLEFTBASE, limits),
        ("gamma", CARETRIGHTBASE, 2 / limits),
    ]:
        figure = plots.plot_gamma(tree, variable=variable)
        ax = figure.axes[0]
        (shading,) = ax.findobj(StepPatch)
        assert_allclose(shading.get_data().values[:2], expected, rtol=1e-4)
        assert points(ax, "o")[:, 1].tolist() == [0]
        assert points(ax, arrowhead)[:, 1].tolist() == [1, 2]
        assert {"below detection", "runs off the axis"} <= set(key_labels(figure))

    # Drawn alone, a group that is always off still has an axis of ordinary scales.
    ax = plots.plot_gamma(tree, groups=[2]).axes[0]
    assert ax.get_xlim()[0] < 1e-3 < ax.get_xlim()[1]
    assert not points(ax, "o").size


def test_a_group_of_which_the_data_say_nothing_is_all_below_detection():
    scale = np.exp(Z)[:, None] * [1, 1]
    tree = tree_of(scale=(("g",), scale), shrinkage=(("g",), 1 / (1 + scale * [100, 0])))
    ax = plots.plot_gamma(tree, groups=[0, 1]).axes[0]
    (shading,) = ax.findobj(StepPatch)
    informed, uninformed = shading.get_data().values
    assert informed < intervals(ax).min() < intervals(ax).max() < uninformed


def test_the_shrinkage_names_the_features_that_matter(posterior):
    tree = posterior.to_arviz(draws=400)
    mean_shrinkage = tree["posterior"]["shrinkage"].mean(("chain", "draw")).to_numpy()
    for source in (posterior, tree):
        figure = plots.plot_shrinkage(source, truth=DATA.coef, top=3)
        assert set(named_peaks(figure)) == ACTIVE_NAMES
        assert "all 150 groups" in figure.get_suptitle()
        place, value = points(figure.axes[0], "o").T
        assert sorted(place) == list(range(150))
        assert_allclose(value, mean_shrinkage[place.astype(int)], atol=0.06)
        assert points(figure.axes[0], "x")[:, 0].tolist() == np.flatnonzero(DATA.active).tolist()


def test_the_shrinkage_lies_along_the_genome(posterior):
    positions = np.tile(10 * np.arange(75), 2)
    variants = Variants(("1",) * 75 + ("X",) * 75, positions, ("A C",) * 150)
    with_variants = dataclasses.replace(fit_of(posterior), schema=Schema(variants=variants))
    figure = plots.plot_shrinkage(sbmtl.Posterior(with_variants), top=3)
    assert [label.get_text() for label in figure.axes[0].get_xticklabels()] == ["1", "X"]
    places = {name: place for name, (place, _) in named_peaks(figure).items()}
    active = np.flatnonzero(DATA.active)
    assert places == {f"x{j}": positions[j] + 741 * (j >= 75) for j in active}


def test_the_names_of_neighbouring_peaks_do_not_overlap():
    shrinkage = np.ones((2, 5000))
    shrinkage[:, :6] = shrinkage[:, -6:] = 0.1
    figure = plots.plot_shrinkage(tree_of(shrinkage=(("g",), shrinkage)), top=12)
    figure.draw_without_rendering()
    names = figure.axes[0].findobj(Annotation)
    boxes = [super(Annotation, name).get_window_extent() for name in names]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 12


def test_a_wide_hinton_diagram_shows_the_leading_features_and_a_key_to_scale():
    weights = np.random.default_rng(0).normal(0, 0.01, (5, 2000))
    weights[2, 1234] = -2.0
    ax = plots.plot_hinton(weights)
    ax.figure.draw_without_rendering()
    assert ax.get_window_extent().height > 0.5 * ax.figure.dpi
    assert "the leading 30 of 2,000 features" in ax.figure.get_suptitle()
    assert "1234" in [label.get_text() for label in ax.get_xticklabels()]

    squares = [ax.transData.transform(path.vertices) for path in ax.collections[0].get_paths()]
    largest_area = max(np.ptp(square[:, 0]) ** 2 for square in squares)
    numbers = [float(text.get_text().replace("−", "-")) for text in ax.findobj(TextArea)]
    areas = [box.get_window_extent().height ** 2 for box in ax.findobj(AuxTransformBox)]
    assert_allclose(areas, largest_area * np.abs(numbers) / 2)


def test_a_hinton_diagram_stacks_fits_and_matches_a_frame_by_name():
    frame = pd.DataFrame(MEANS, index=["s", "t"], columns=list("abcd"))
    ax = plots.plot_hinton({"truth": frame.iloc[:, ::-1], "run": own_tree(gene=list("abcd"))})
    assert row_names(ax.figure) == ["truth: s", "truth: t", "run: s", "run: t"]
    sides = np.array([np.ptp(path.vertices[:, 0]) for path in ax.collections[0].get_paths()])
    assert_allclose(sides[:8], sides[8:], atol=1e-6)


@pytest.mark.parametrize("picture", PICTURES)
def test_a_posterior_is_plotted_without_exporting_it(picture, posterior, monkeypatch):
    tree = posterior.to_arviz(draws=8)
    monkeypatch.delattr(sbmtl.Posterior, "to_arviz")
    figure = picture({"tree": tree, "posterior": posterior}).figure
    names = {text.get_text() for text in figure.findobj(plt.Text)}
    assert names >= ACTIVE_NAMES


@pytest.mark.slow
@pytest.mark.parametrize("picture", PICTURES)
def test_long_names_and_many_fits_stay_within_a_page(picture):
    rng = np.random.default_rng(0)
    coords = {
        "gene": [f"Wide Name Of A Gene, in $ or $, number {gene}" for gene in range(300)],
        "trait": [f"Wide Name Of A Trait, number {trait}" for trait in range(40)],
    }
    weights = rng.normal(size=(4, 40, 300))
    scale = np.exp(rng.normal(size=(4, 300)))
    tree = tree_of(coords, W=(("trait", "gene"), weights), scale=(("gene",), scale))
    figure = picture({f"A long label for the fit number {k}": tree for k in range(4)}).figure
    figure.draw_without_rendering()
    width, height = figure.get_size_inches()
    assert width <= 7.001
    assert height <= 9.001
    drawn = figure.get_tightbbox()
    assert drawn.min.min() > -0.01
    assert (drawn.max < [width + 0.01, height + 0.01]).all()


ONLY_WEIGHTS = tree_of(W=(("p", "d"), np.ones((2, 2, 5))))
REFUSALS = [
    (lambda: plots.plot_weights(MEANS), "Only a Posterior, an ArviZ tree or a NumPyro MCMC"),
    (lambda: plots.plot_weights({}), "dict of fits is empty"),
    (lambda: plots.plot_weights(xr.DataTree()), 'no "posterior"'),
    (lambda: plots.plot_gamma(ONLY_WEIGHTS), "gamma is not in 'posterior'"),
    (lambda: plots.plot_shrinkage(own_tree(), variable="shrinkage"), "shrinkage is not in"),
    (lambda: plots.plot_gamma(own_tree(), variable="W"), "variable must be"),
    (lambda: plots.plot_hinton(tree_of(beta=(("d",), np.ones((2, 3))))), 'variable "W"'),
    (lambda: plots.plot_heatmap(tree_of(W=("abc", np.ones((2, 2, 3, 4))))), "choose one with"),
    (lambda: plots.plot_hinton(np.array([[1.0, np.nan]])), "NaN"),
    (lambda: plots.plot_weights({"a": own_tree(), "b": ONLY_WEIGHTS}), "'b' has 5 features"),
    (
        lambda: plots.plot_gamma({"a": own_tree(gene=[*"abcd"]), "b": own_tree(gene=[*"abce"])}),
        "'b' lacks groups that 'a' has: 'd'",
    ),
    (lambda: plots.plot_weights(own_tree(), features=["z"]), "'z' is not among the features"),
    (lambda: plots.plot_weights(own_tree(), tasks=[]), "tasks is empty"),
    (lambda: plots.plot_heatmap(own_tree(), top=0), "top must be a whole number"),
    (lambda: plots.plot_heatmap(own_tree(), standardized=True), "needs a Posterior"),
    (lambda: plots.plot_heatmap(own_tree(), truth=MEANS.T), r"truth must be the \(2, 4\)"),
]


@pytest.mark.parametrize(("call", "message"), REFUSALS)
def test_what_cannot_be_plotted_is_refused_in_words(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
    assert not plt.get_fignums()


@pytest.mark.full
def test_a_numpyro_run_is_plotted_like_its_tree():
    import arviz as az
    import jax
    import numpyro
    from numpyro import distributions as dist
    from numpyro.infer import MCMC, NUTS

    def program():
        gamma = numpyro.sample("gamma", dist.Gamma(5.0, 5.0 * SCALES))
        numpyro.sample("W", dist.Normal(MEANS, gamma**-0.5))

    mcmc = MCMC(NUTS(program), num_warmup=100, num_samples=100, progress_bar=False)
    with pytest.raises(ValueError, match="no draws yet"):
        plots.plot_weights(mcmc)
    mcmc.run(jax.random.key(0))
    fits = {"run": mcmc, "tree": az.from_numpyro(mcmc)}
    for picture in PICTURES:
        picture(fits).figure.draw_without_rendering()
    for picture in (plots.plot_weights, plots.plot_gamma):
        of_run, of_tree = intervals(picture(fits).axes[0])
        assert_allclose(of_run, of_tree)
