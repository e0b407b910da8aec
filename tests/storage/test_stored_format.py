"""The stored names are frozen, and a model always gives the same bytes."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
import pytest

import jaxnb
from jaxnb.model.params import Grouping
from jaxnb.storage import RECORDS
from jaxnb.storage.record_type import RecordType
from tests.support import ROOT, slow

SAVED_MODELS = ROOT / "tests" / "saved_models"
BLEND_PATH = SAVED_MODELS / "v3" / "blend_trees.safetensors"
STORED_NAMES = json.loads((SAVED_MODELS / "stored_names.json").read_text())


@pytest.mark.parametrize("tag", sorted(RECORDS | STORED_NAMES))
def test_every_field_is_mapped_to_its_frozen_name(tag):
    record = RECORDS[tag]
    stored_names = [record.stored_names[name] for name in record.field_names]
    assert stored_names == STORED_NAMES.get(tag), (
        "Stored names and their order never change. Append a new field to its class, and to "
        "tests/saved_models/stored_names.json."
    )


def test_an_unmapped_field_raises():
    class Point(NamedTuple):
        x: int
        y: int = 0

    with pytest.raises(TypeError, match=r"Point has the fields \('x', 'y'\), but RECORDS maps"):
        RecordType(Point, x="x").get_stored_fields(Point(1, 2))


def test_repeated_saves_give_the_same_bytes(tmp_path):
    params, path, contents = jaxnb.load(BLEND_PATH), tmp_path / "model", set()
    for _ in range(20):
        jaxnb.save(path, params, metadata={"note": "für"})
        contents.add(path.read_bytes())
        params = jaxnb.load(path)
    assert len(contents) == 1


@slow
def test_another_process_saves_the_same_bytes(tmp_path):
    jaxnb.save(tmp_path / "parent", jaxnb.load(BLEND_PATH))
    script = "import jaxnb, sys; jaxnb.save(sys.argv[2], jaxnb.load(sys.argv[1]))"
    command = [sys.executable, "-c", script, BLEND_PATH, tmp_path / "child"]
    subprocess.run(command, check=True, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": "1"})
    assert (tmp_path / "child").read_bytes() == (tmp_path / "parent").read_bytes()


def test_grouping_is_saved(tmp_path):
    params = jaxnb.load(BLEND_PATH)
    assert params.grouping is None
    grouping = Grouping(np.array(40, np.float32), np.array(10, np.float32))
    jaxnb.save(tmp_path / "model", replace(params, grouping=grouping))
    loaded = jaxnb.load(tmp_path / "model").grouping
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), loaded, grouping)
