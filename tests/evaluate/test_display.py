"""The text and HTML representations of results are tables that pandas can parse."""

from io import StringIO
from xml.etree import ElementTree

import jax
import numpy as np
import pandas as pd

import jaxnb
from jaxnb.evaluate.metrics import Metrics
from jaxnb.evaluate.out_of_bag import Curve, Tuning
from jaxnb.evaluate.uncertainty import Uncertainty
from tests.support import KEY, make_blobs


def parse_first_table(result):
    """Parse the first table of `repr(result)`, and assert that the HTML table equals it."""
    text = repr(result).split("\n\n")[0]
    table = ElementTree.fromstring(f"<all>{result._repr_html_()}</all>").find(".//table")
    html_rows = [[element.text for element in row] for row in table.iter("tr")]
    assert html_rows == [line.split() for line in text.splitlines()[1:]]
    return pd.read_csv(StringIO(text), sep=r"\s+", skiprows=1, index_col=0, na_values="...")


def test_cross_validation_table_shows_fold_metrics_mean_and_std():
    X, y = make_blobs(120)
    labels = np.array(["<b>new</b>", "R&D", "two\nlines"])[y]
    result = jaxnb.cross_validate(KEY, X, labels, jaxnb.pav_gnb(n_members=10), folds=4)
    table = parse_first_table(result)
    assert list(table) == ["accuracy", "f1_weighted", "log_loss", "brier", "auc"]
    for name in table:
        scores = getattr(result, name)
        expected = [*scores, scores.mean(), scores.std(ddof=1)]
        np.testing.assert_allclose(table[name], expected, atol=1e-4)
    title = ElementTree.fromstring(result._repr_html_()).find("p").text
    assert title == repr(result).splitlines()[0]
    assert "'<b>new</b>', 'R&D'" in title


def test_curve_and_tuning_tables_show_their_metrics(rng):
    curve = Curve(np.array([1, 10, 100]), *rng.random((4, 3)))
    np.testing.assert_allclose(parse_first_table(curve).reset_index().T, curve, atol=1e-4)
    scores = {fraction: Metrics(*rng.random(4)) for fraction in (0.5, 1.0)}
    tuning = Tuning(jaxnb.pav_gnb(), 0.5, 10, scores, curve)
    np.testing.assert_allclose(parse_first_table(tuning).loc[0.5], scores[0.5], atol=1e-4)
    assert "feature_fraction=0.5 and n_members=10" in repr(tuning)
    assert repr(curve) in repr(tuning)


def test_uncertainty_table_is_truncated_and_handles_any_leaves(rng):
    result = Uncertainty(*rng.random((2, 1000, 3)), rng.random(1000))
    table = parse_first_table(result)
    assert len(table) < 20
    expected_last_row = [
        result.spread[-1].max(),
        result.standard_error[-1].max(),
        result.label_change[-1],
    ]
    np.testing.assert_allclose(table.loc["999"], expected_last_row, atol=1e-4)
    assert parse_first_table(jax.tree.map(lambda leaf: leaf[:0], result)).empty
    for mapped in (jax.eval_shape(lambda r: r, result), jax.tree.map(np.mean, result)):
        assert repr(mapped).startswith("Uncertainty(")
        assert mapped._repr_html_() is None


def test_dollar_signs_are_excluded_from_mathjax():
    table = pd.DataFrame({"price": ["$1 to $5", "$5 to $10"] * 2})
    params = jaxnb.fit(KEY, table, table["price"], jaxnb.naive_bayes())
    drift = jaxnb.drift(params, pd.DataFrame({"price": ["$10 to $20"]}))
    for result, level in ((params, "$5 to $10"), (drift, "$10 to $20")):
        root = ElementTree.fromstring(result._repr_html_())
        assert {"tex2jax_ignore", "mathjax_ignore"} <= set(root.get("class").split())
        assert level in "".join(root.itertext())
