"""Export a model as an ONNX file, for inference in any language and without JAX."""

from jaxnb.onnx.api import export

__all__ = ["export"]
