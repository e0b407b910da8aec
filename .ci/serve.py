"""Score exported models with only ONNX Runtime and NumPy, as a service without JAX would.

`serve.py DIRECTORY` runs each NAME.onnx on the inputs in NAME.json, and compares the output with
the expected posterior in that file.
"""

import json
import sys
from pathlib import Path

sys.modules.update(dict.fromkeys(["jax", "jaxlib", "jaxnb", "onnx"]))  # Blocks these imports.

import numpy as np  # noqa: E402
import onnxruntime  # noqa: E402

model_paths = sorted(Path(sys.argv[1]).glob("*.onnx"))
assert model_paths, f"The directory {sys.argv[1]} contains no .onnx files."
for model_path in model_paths:
    case = json.loads(model_path.with_suffix(".json").read_text())
    session = onnxruntime.InferenceSession(model_path)
    inputs = {name: np.array(values) for name, values in case["inputs"].items()}
    (posterior,) = session.run(["posterior"], inputs)
    np.testing.assert_allclose(posterior, case["posterior"], rtol=0, atol=1e-4, equal_nan=False)
print(f"ONNX Runtime alone scores {len(model_paths)} models.")
