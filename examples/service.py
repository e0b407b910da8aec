"""Score single requests with the ONNX model that credit.py exports, without JAX or jaxnb."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime


class Service:
    def __init__(self, path: Path) -> None:
        self.session = onnxruntime.InferenceSession(path)
        entries = self.session.get_modelmeta().custom_metadata_map
        self.model_info = {key: json.loads(value) for key, value in entries.items()}

    def score_request(self, request: dict[str, Any]) -> dict[str, Any]:
        """Return the risk and the decision. Columns absent from `request` count as missing."""
        is_text = {node.name: "string" in node.type for node in self.session.get_inputs()}
        inputs = {
            column["input"]: encode_input(
                request.get(column["column"]), column["kind"], is_text[column["input"]]
            )
            for column in self.model_info["columns"]
        }
        (posterior,) = self.session.run(["posterior"], inputs)
        risk = float(posterior[0, self.model_info["classes"].index(True)])
        is_declined = risk > self.model_info["metadata"]["max_risk"]
        return {"risk": round(risk, 3), "decision": "decline" if is_declined else "approve"}


def encode_input(value: Any, kind: str, is_text: bool) -> np.ndarray:
    if is_text:
        return np.array(["" if value is None else str(value)])
    if kind == "date":
        return (np.array([value], "datetime64[s]") - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return np.array([value], float)
