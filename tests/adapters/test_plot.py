"""The data, labels and layout of the figures in `jaxnb.plot`."""

from itertools import pairwise

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import jaxnb
from jaxnb import plot
from jaxnb.evaluate.reasons import Explanation
from jaxnb.inspection.effects import Effect, EffectAxis
from jaxnb.inspection.partial_dependence import compute_partial_dependence
from jaxnb.plot.effects import draw_effect
from tests.support import KEY, make_blobs, mark_slow_after, slow

plt.switch_backend("agg")

X, CODES = make_blobs(200)
PRICE = r"$\price$ <b>"  # This name is invalid mathtext, so it must be escaped to render.
Y = np.array(["$a_$", "_b", "c"])[CODES]
TABLE = pd.DataFrame(
    {
        PRICE: 1000 * X[:, 0] + 1e6,
        "smooth": X[:, 1],
        "kind": np.where(X[:, 2] > 0, "$^$", "plain"),
        "count": np.abs(3 * X[:, 3]).round(),
        "flag": 1 * (X[:, 3] > 0),
    }
)


@pytest.fixture(scope="module")
def params():
    likelihood = {"smooth": "kde", "count": "poisson", "flag": "bernoulli"}
    return jaxnb.fit(KEY, TABLE, Y, jaxnb.naive_bayes(likelihood=likelihood))


@pytest.fixture
def ax():
    figure, ax = plt.subplots()
    yield ax
    figure.canvas.draw()
    plt.close(figure)


def test_reliability_plots_observed_frequency_per_bin(ax):
    probability = np.repeat([0.2, 0.9, np.nan], 10)
    y = np.r_[[1] * 3, [0] * 7, [1] * 6, [0] * 14]
    assert plot.reliability(np.c_[1 - probability, probability], y, label="_raw", ax=ax) is ax
    np.testing.assert_allclose(ax.lines[-1].get_xydata(), [[0.2, 0.3], [0.9, 0.6]])
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["_raw"]


def test_reliability_requires_classes_when_y_lacks_a_class(ax):
    posterior, y = np.eye(3)[[0, 1]], [1, 2]
    with pytest.raises(ValueError, match=r"Pass classes=params\.classes"):
        plot.reliability(posterior, y, ax=ax)
    plot.reliability(posterior, y, classes=[1, 2, 3], ax=ax)
    np.testing.assert_allclose(ax.lines[-1].get_xydata(), [[1, 1]])


def test_gaussian_densities_are_in_original_units(params, ax):
    assert plot.densities(params, PRICE, ax=ax) is ax
    x, density = ax.lines[1].get_data()
    values = TABLE[PRICE][CODES == 1]
    np.testing.assert_allclose(density, stats.norm.pdf(x, values.mean(), values.std(ddof=0)), 1e-3)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [r"\$a_\$", "_b", "c"]


@pytest.mark.parametrize("column", ["smooth", "count"])
def test_kde_and_poisson_densities_match_class_means(column, params, ax):
    for k, line in enumerate(plot.densities(params, column, ax=ax).lines):
        x, density = line.get_data()
        values, expected_mass = TABLE[column][k == CODES], 1
        if column == "smooth":  # Kernel tails outside the data range are not plotted.
            reference_model = stats.gaussian_kde(values, 0.9 * len(values) ** -0.2)
            expected_mass = reference_model.integrate_box_1d(x[0], x[-1])
        assert density @ np.gradient(x) == pytest.approx(expected_mass, abs=0.01)
        assert (x * density) @ np.gradient(x) == pytest.approx(values.mean(), abs=0.1)


@pytest.mark.parametrize(("column", "second_level"), [("kind", "plain"), ("flag", 1)])
def test_level_probabilities_are_plotted_as_bars(column, second_level, params, ax):
    is_second = TABLE[column][CODES == 0] == second_level
    bar = plot.densities(params, column, ax=ax).containers[0][1]
    assert bar.get_height() == pytest.approx((is_second.sum() + 1) / (len(is_second) + 2))


def test_importance_bars_are_sorted_in_descending_order(params, ax):
    assert plot.importance(params, [0.1, 0.5, 0, 0.2, -0.1], ax=ax) is ax
    assert [bar.get_width() for bar in ax.patches] == [0.5, 0.2, 0.1, 0, -0.1]
    assert ax.get_yticklabels()[0].get_text() == "smooth"


def test_explanation_bars_equal_contributions(params, ax):
    explanation = jaxnb.explain(params, TABLE[:2])
    assert plot.explanation(explanation, row=1, label="c", ax=ax) is ax
    assert sorted(bar.get_width() for bar in ax.patches) == sorted(
        explanation.contributions[1, :, 2]
    )


def test_oob_error_plots_one_minus_accuracy(ax):
    curve = jaxnb.oob_curve(KEY, X, Y)
    np.testing.assert_array_equal(
        plot.oob_error(curve, ax=ax).lines[0].get_ydata(), 1 - curve.accuracy
    )


def test_decision_surface_colors_match_predicted_classes(ax):
    X, y = np.array([[0, 0], [1, 9], [4, 0], [5, 9]]), [0, 0, 1, 1]
    assert plot.decision_surface(jaxnb.fit(KEY, X, y, jaxnb.naive_bayes()), X, y, ax=ax) is ax
    red, _, blue = np.moveaxis(ax.images[0].get_array(), 2, 0)
    assert (blue > red)[:, :100].all()
    assert (red > blue)[:, 100:].all()


def test_invalid_columns_are_rejected(params):
    with pytest.raises(ValueError, match="The model has no column 'age'"):
        plot.densities(params, "age")
    with pytest.raises(ValueError, match="Pass two of the model's numeric columns"):
        plot.decision_surface(params, TABLE, Y, ["smooth", "kind"])


def get_tick_labels(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def test_densities_are_limited_to_the_data_range(params, ax):
    for column, rows in ((PRICE, TABLE), ("count", TABLE), ("smooth", None)):
        x = plot.densities(params, column, rows, ax=ax).lines[-1].get_xdata()
        values = TABLE[column]
        assert values.min() - 1e-4 <= x.min() < values.quantile(0.02) + 1e-4
        assert values.quantile(0.98) < x.max() <= values.max() + 1e-4


def test_importance_uses_custom_feature_names(params, ax):
    plot.importance(params, [0.1, 0.5, 0, 0.2, -0.1], names=np.array([*"abcd", "$"]), ax=ax)
    assert get_tick_labels(ax.yaxis) == ["b", "d", "a", "c", r"\$"]


def make_explanation(contributions, columns, terms, values, scale="log odds"):
    contributions = np.array(contributions)[..., None] * [0, 1]
    baseline, classes = np.zeros((len(contributions), 2)), np.array(["no", "yes"])
    return Explanation(baseline, contributions, columns, classes, scale, terms, values)


def test_explanation_plot_labels_values_and_interactions_for_one_class(ax):
    values = np.array([[3.5, "$^$"], [None, "b"]], object)
    explanation = make_explanation(
        [[1, 0, 1], [-1, 0.5, -2]], ("a", "k", ("a", "k")), ((0,), (1,), (0, 1)), values
    )
    assert plot.explanation(explanation, 0, ax=ax).get_title() == "P(yes) from 0.500 to 0.881"
    assert get_tick_labels(ax.yaxis) == ["a = 3.5", r"a × k = 3.5, \$^\$"]
    ax.clear()
    assert plot.explanation(explanation, 1, ax=ax).get_title() == "P(yes) from 0.500 to 0.076"
    assert get_tick_labels(ax.yaxis) == ["a × k = missing, b", "a = missing", "k = b"]
    assert [bar.get_width() for bar in ax.patches] == [-2, -1, 0.5]
    assert ax.get_xlabel() == "change in log odds of yes"
    with pytest.raises(ValueError, match=r"row is 2\. Pass a row index from 0 to 1"):
        plot.explanation(explanation, 2)


# Effects


def compute_mean_posterior(params, table, values):
    changed = table.copy()
    for column, value in values.items():
        changed[column] = value
    return np.asarray(jaxnb.posterior(params, changed)).mean(0)


@slow
def test_effect_equals_partial_dependence(params, ax):
    table = TABLE.assign(smooth=TABLE["smooth"].mask(np.arange(200) < 30))
    assert plot.effect(params, "smooth", table, label="c", ax=ax) is ax
    curve, missing = ax.lines
    for x, actual in [*curve.get_xydata()[::13], (np.nan, *missing.get_ydata())]:
        assert actual == pytest.approx(
            compute_mean_posterior(params, table, {"smooth": x})[2], abs=1e-5
        )
    assert (get_tick_labels(ax.xaxis)[-1], ax.get_ylabel()) == ("missing", "mean P(c)")


def test_two_column_partial_dependence_matches_brute_force(params):
    actual = compute_partial_dependence(params, (2, 4), TABLE)
    kinds, flags = (axis.at for axis in actual.positions)
    np.testing.assert_array_equal(actual.counts, pd.crosstab(TABLE["kind"], TABLE["flag"]))
    expected = [
        [compute_mean_posterior(params, TABLE, {"kind": k, "flag": f}) for f in flags]
        for k in kinds
    ]
    np.testing.assert_allclose(actual.values, expected, atol=1e-5)


@slow
def test_forest_effect_and_surface_average_over_other_columns(ax, rng):
    """Rows with a missing value in column 2 are in class 1 regardless of column 0."""
    X = rng.normal(size=(400, 3))
    X[::4, 2] = np.nan
    y = np.isnan(X[:, 2]) | (X[:, 0] > 0)
    params = jaxnb.fit(KEY, X, y, jaxnb.random_forest(n_members=10))
    red, _, blue = np.moveaxis(
        plot.decision_surface(params, X, y, ax=ax).images[0].get_array(), 2, 0
    )
    assert (blue > red)[:, :15].all()
    assert (red > blue)[:, -15:].all()
    ax.clear()
    curve = plot.effect(params, 0, X, ax=ax).lines[0].get_ydata()
    np.testing.assert_allclose(curve[[0, -1]], [0.25, 1], atol=0.1)


@slow
def test_effect_of_sparse_token_count_equals_partial_dependence(ax):
    counts, y = np.eye(4)[[0, 1, 2, 3, 0, 2]], [0, 0, 1, 1, 0, 1]
    params = jaxnb.fit(KEY, sparse.csr_array(counts), y, jaxnb.naive_bayes())
    actual = plot.effect(params, 2, sparse.csr_matrix(counts), ax=ax).lines[0].get_ydata()
    expected = [compute_mean_posterior(params, pd.DataFrame(counts), {2: n})[1] for n in (0, 1)]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@slow
@pytest.mark.parametrize("n_days", [1, 3, 2000])
def test_axis_labels_handle_dates_and_constant_columns(n_days, ax):
    days = np.datetime64("2024-01-01") + np.arange(200) * n_days // 200
    table = pd.DataFrame({("a", "day"): days, ("a", "x"): X[:, 0], ("b", "kind"): TABLE["kind"]})
    params, names = jaxnb.fit(KEY, table, Y, jaxnb.naive_bayes()), list(table)
    plot.effect(params, names[0], table, ax=ax)
    assert all(label.startswith("202") for label in get_tick_labels(ax.xaxis))
    for column in (names[1], names[2], names[1:]):
        ax.clear()
        plot.effect(params, column, table.reindex([999]).astype(object), ax=ax)
        assert get_tick_labels(ax.xaxis) == ["missing"]
    ax.clear()
    plot.decision_surface(params, table, Y, ax=ax)
    assert all(label.startswith("202") for label in get_tick_labels(ax.xaxis))


def test_effect_rejects_missing_rows_and_duplicate_columns(params):
    with pytest.raises(ValueError, match=r"effect requires X for a non-additive model\. Pass X"):
        plot.effect(params, "smooth")
    with pytest.raises(ValueError, match="X has no rows"):
        plot.effect(params, "smooth", TABLE[:0])
    with pytest.raises(ValueError, match="Pass one column, or two different columns"):
        plot.effect(params, ("smooth", 1), TABLE)


EDGES = EffectAxis("balance", "edges", np.array([0.0, 10, 40]), has_missing=True)
LEVELS = EffectAxis(PRICE, "levels", ("$^$", "plain"))


def make_effect(*axes):
    shape = tuple(axis.n_present + len(axis.extra_labels) for axis in axes)
    counts = 1 + np.arange(np.prod(shape)).reshape(shape)
    values = counts[..., None] * np.array([-1.0, 1])
    return Effect(axes, values, counts, np.array(["no", "yes"]), "log odds", abs(values) / 10)


def test_binned_effect_is_a_step_plot_with_error_bands(ax):
    draw_effect(make_effect(EDGES), ax=ax)
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), [[0, 1], [10, 1], [10, 2], [40, 2]])
    band, bar = ax.collections
    assert set(band.get_paths()[0].vertices[:, 1].round(6)) == {0.8, 1.2, 1.6, 2.4}
    np.testing.assert_allclose(bar.get_segments()[0][:, 1], [2.4, 3.6])
    areas = np.array([bar.get_width() * bar.get_height() for bar in ax.patches])
    np.testing.assert_allclose(areas / areas[0], [1, 2, 3])
    assert (get_tick_labels(ax.xaxis)[-1], ax.get_ylabel()) == ("missing", "log odds of yes")


def test_special_values_are_drawn_beside_the_curve_and_the_heat_map(ax):
    axis = EDGES._replace(special_values=("-9", "$^$"))
    draw_effect(make_effect(axis), ax=ax)
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), [3, 4, 5])
    np.testing.assert_allclose(ax.lines[1].get_xdata().astype(float), ax.get_xticks()[-3:])
    assert get_tick_labels(ax.xaxis)[-3:] == ["-9", r"\$^\$", "missing"]
    ax.clear()
    draw_effect(make_effect(axis, LEVELS), ax=ax)
    assert get_tick_labels(ax.xaxis)[-3:] == ["-9", r"\$^\$", "missing"]
    np.testing.assert_array_equal(ax.get_xticks()[-3:], [2, 3, 4])


def test_curve_does_not_extend_to_a_special_value(ax, rng):
    values = np.r_[rng.integers(1, 60, 600), [-999] * 200][:, None]
    cfg = jaxnb.additive(bin_edges={0: [15, 30, 45]}, special_values={0: [-999]})
    plot.effect(jaxnb.fit(KEY, values, values[:, 0] > rng.normal(30, 9, 800), cfg), 0, ax=ax)
    assert 0 <= ax.lines[0].get_xdata().min() < 15
    assert get_tick_labels(ax.xaxis)[-1] == "-999"


SKEWED_COLUMNS = {
    "heavy tail": lambda rng: rng.lognormal(10, 2, 2000),
    "outliers": lambda rng: np.r_[rng.beta(1, 2, 1994), rng.uniform(100, 5e4, 6)],
    "sentinel": lambda rng: np.r_[rng.normal(50, 10, 1940), [999_999] * 60],
    "two tails": lambda rng: rng.standard_cauchy(2000),
}


@pytest.mark.parametrize("uses_rows", mark_slow_after([False, True]))
@pytest.mark.parametrize("make_values", mark_slow_after(SKEWED_COLUMNS))
def test_central_rows_get_a_large_part_of_the_axis(make_values, uses_rows, ax, rng):
    values = make_values(rng)[:, None]
    y = stats.rankdata(values) / len(values) > rng.random(len(values))
    params = jaxnb.fit(KEY, values, y, jaxnb.additive())
    plot.effect(params, 0, values if uses_rows else None, ax=ax)
    ax.figure.canvas.draw()
    points = np.c_[np.quantile(values, [0.05, 0.95]), [0, 0]]
    low, high = (ax.transData + ax.transAxes.inverted()).transform(points)[:, 0]
    assert 0 < low < high < 1
    assert high - low > 0.4


def test_red_raises_the_output_and_blue_lowers_it(ax):
    values = np.array([[1, 2]], object)
    plot.explanation(make_explanation([[2, -1]], ("a", "b"), ((0,), (1,)), values), ax=ax)
    colors = [bar.get_facecolor() for bar in ax.patches]
    assert [red > blue for red, _, blue, _ in colors] == [True, False]
    term = make_effect(EDGES, LEVELS)
    for effect in (term, term._replace(scale="probability", errors=None)):
        ax.clear()
        colors = draw_effect(effect, ax=ax).images[0].to_rgba(np.array([6, -6]))
        assert [red > blue for red, _, blue, _ in colors] == [True, False]


@slow
@pytest.mark.parametrize(
    ("loss", "quantity"), [("squared_error", "prediction"), ("poisson", "log prediction")]
)
def test_plots_of_a_numeric_target_name_its_scale(loss, quantity, ax):
    rows, offset = TABLE[["smooth", "kind"]], np.full(len(TABLE), 0.1)
    y = TABLE["count"] + 3 * (TABLE["smooth"] > 0)
    params = jaxnb.fit(KEY, rows, y, jaxnb.additive(loss=loss), offset=offset)
    assert plot.effect(params, "smooth", ax=ax).get_ylabel() == f"change in {quantity}"
    scores = [r["points"]["target"] for r in jaxnb.scorecard(params) if r["term"] == "smooth"]
    assert set(ax.lines[0].get_ydata()) <= set(scores)
    assert plot.effect(params, "kind", rows, ax=ax).get_ylabel() == f"mean {quantity}"
    explanation = jaxnb.explain(params, rows, offset=offset)
    assert plot.explanation(explanation, ax=ax).get_xlabel() == f"change in {quantity}"
    assert "deviance" in plot.importance(params, [1, 2], ax=ax).get_xlabel()
    with pytest.raises(ValueError, match=r"decision_surface.*numeric"):
        plot.decision_surface(params, rows, y)


def test_interaction_is_a_heat_map(ax):
    draw_effect(make_effect(EDGES, LEVELS), "no", ax=ax)
    np.testing.assert_array_equal(ax.images[0].get_array(), [[-1, -3, -5], [-2, -4, -6]])
    assert ax.images[0].norm(0) == 0.5
    ticks = dict(zip(get_tick_labels(ax.xaxis), ax.get_xticks(), strict=True))
    assert ticks == {"0": -0.5, "10": 0.5, "missing": 2}
    assert get_tick_labels(ax.yaxis) == [r"\$^\$", "plain"]


DENSE_AXES = {
    "levels": EffectAxis(
        "a", "levels", [f"a level with a long name, {i}" for i in range(40)], True
    ),
    "dates": EffectAxis("a", "edges", np.datetime64("2024-01-03") + np.arange(0, 200, 7), True),
    "amounts": EffectAxis("a", "points", np.linspace(1e7, 9e7, 30), True),
}


@pytest.mark.parametrize("n_columns", mark_slow_after([1, 2]))
@pytest.mark.parametrize("axis", mark_slow_after(DENSE_AXES))
def test_tick_labels_do_not_overlap(axis, n_columns):
    figure, ax = plt.subplots(figsize=(4.5, 4), layout="constrained")
    draw_effect(make_effect(*[axis] * n_columns), ax=ax)
    figure.canvas.draw()
    for plot_axis in (ax.xaxis, ax.yaxis):
        texts = plot_axis.get_ticklabels()
        assert len(set(get_tick_labels(plot_axis))) == len(texts) > 2
        for left, right in pairwise(texts):
            if left.get_rotation():  # Rotated labels have overlapping bounding boxes.
                a, b = ax.transData.transform([left.get_position(), right.get_position()])
                distance = (b - a)[0] * np.sin(np.radians(left.get_rotation()))
                assert distance >= left.get_fontsize() * figure.dpi / 72
            else:
                assert not left.get_window_extent().overlaps(right.get_window_extent())
    plt.close(figure)
