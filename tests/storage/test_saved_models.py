"""Models saved by earlier releases reproduce the posteriors recorded when they were saved."""

import json

import jax
import numpy as np
import pytest
import scipy.sparse

import jaxnb
from jaxnb import stream
from tests.saved_models.write import score_rows
from tests.support import ROOT

MODELS = sorted((ROOT / "tests" / "saved_models").glob("*/*.safetensors"))


def to_params(model):
    return stream.finish(model) if isinstance(model, stream.Stream) else model


@pytest.mark.filterwarnings("ignore:Column 'joined' had the time zone")
@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_saved_model_matches_expected_posteriors_and_round_trips(path, tmp_path):
    expected = json.loads(path.with_name("posteriors.json").read_text())[path.stem]
    rows = json.loads(path.with_name("rows.json").read_text())[expected["rows"]]
    rows = scipy.sparse.csr_array(rows) if expected["rows"] == "sparse" else rows
    model = jaxnb.load(path)
    actual = score_rows(to_params(model), rows)
    np.testing.assert_allclose(actual, expected["posterior"], atol=1e-5)
    jaxnb.save(tmp_path / "resaved", model)
    copy = jaxnb.load(tmp_path / "resaved")
    assert jax.tree.structure(copy) == jax.tree.structure(model)
    np.testing.assert_array_equal(score_rows(to_params(copy), rows), actual)
