"""Run exported models in ONNX Runtime.

`python -m tests.exported OUTPUT_DIRECTORY` writes the test cases for `.ci/serve.py`.
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd

import jaxnb
from tests.saved_models.write import QUERY_OFFSET

SAVED_MODELS = Path(__file__).parent / "saved_models"
LATEST_MODELS = max(SAVED_MODELS.glob("v*/"), key=lambda directory: int(directory.name[1:]))


def make_onnx_inputs(path, table):
    """Convert the columns of `table` to the inputs that the ONNX file at `path` declares."""
    model, inputs = onnx.load(path), {}
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    column_inputs = list(model.graph.input)
    if len(column_inputs) > len(metadata["columns"]):
        inputs[column_inputs.pop().name] = np.full(len(table), QUERY_OFFSET)
    for graph_input, description in zip(column_inputs, metadata["columns"], strict=True):
        values = table[description["column"]]
        if graph_input.type.tensor_type.elem_type == onnx.TensorProto.STRING:
            inputs[graph_input.name] = np.array(
                ["" if pd.isna(c) else str(c) for c in values], object
            )
        elif description["kind"] == "date":
            seconds = (pd.to_datetime(values) - pd.Timestamp(0)).dt.total_seconds()
            inputs[graph_input.name] = seconds.to_numpy()
        else:
            inputs[graph_input.name] = values.to_numpy(float, na_value=np.nan)
    return inputs


def open_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Idle ONNX Runtime threads busy-wait.
    return onnxruntime.InferenceSession(model, options)


def score_onnx(path, table):
    return open_session(path).run(["posterior"], make_onnx_inputs(path, table))[0]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4, equal_nan=False)


def load_saved_case(name, directory=LATEST_MODELS):
    """Return a saved model, its query rows with missing values, and their expected posteriors."""
    expected = json.loads((directory / "posteriors.json").read_text())[name]
    rows = json.loads((directory / "rows.json").read_text())[expected["rows"]]
    return jaxnb.load(directory / f"{name}.safetensors"), pd.DataFrame(rows), expected["posterior"]


def write_case(directory, name):
    params, table, _ = load_saved_case(name)
    table.loc[::5, "plan"] = "unseen"
    jaxnb.onnx.export(path := directory / f"{name}.onnx", params)
    inputs = {name: values.tolist() for name, values in make_onnx_inputs(path, table).items()}
    case = {"inputs": inputs, "posterior": jaxnb.posterior(params, table).tolist()}
    path.with_suffix(".json").write_text(json.dumps(case))


if __name__ == "__main__":
    for name in ("naive_bayes", "calibrated", "blend_trees"):
        write_case(Path(sys.argv[1]), name)
