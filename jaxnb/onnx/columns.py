"""One ONNX input per column, and the nodes that encode the inputs as `jaxnb.tables` does."""

import math
import unicodedata
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from jaxnb.onnx.graph import ROWS, Graph, declare_tensor
from jaxnb.tables.schema import Categories, Schema
from jaxnb.tables.values import MAX_EXACT_INTEGER

ML_DOMAIN = "ai.onnx.ml"
# Each word adds nodes to the graph. After this many words, whitespace must match exactly.
MAX_SPLIT_WORDS = 8
# The code of a missing value in an ordered column, where NaN is an unseen level. ONNX cannot read
# the NaN payload that distinguishes the two in `jaxnb.tables`.
ORDERED_MISSING_CODE = -1.0
WORD_SEPARATORS = ("\xa0", "\t", "\n")
TRAILING_WHITESPACE = (*WORD_SEPARATORS, "\r", "\r\n")


class ColumnInput(NamedTuple):
    name: str
    column: Hashable
    categories: Categories | None
    is_date: bool

    @property
    def levels(self) -> list[Hashable]:
        """The levels, excluding the trailing None that some models use for missing values."""
        values = self.categories.values if self.categories else ()
        return [level for level in values if level is not None]

    @property
    def is_text(self) -> bool:
        are_numbers = self.levels and all(map(is_exact_in_float64, self.levels))
        return self.categories is not None and not are_numbers

    def build_value_info(self) -> onnx.ValueInfoProto:
        return declare_tensor(self.name, object if self.is_text else np.float64, [ROWS])

    def build_metadata(self) -> dict[str, Any]:
        """The entry for this input in the `columns` metadata of the file."""
        kind = "category" if self.categories else "date" if self.is_date else "number"
        entry = {"input": self.name, "column": encode_json(self.column), "kind": kind}
        if self.categories:
            entry["levels"] = list(map(str if self.is_text else encode_json, self.levels))
        return entry


def is_exact_in_float64(level: Hashable) -> bool:
    return isinstance(level, float) or (isinstance(level, int) and abs(level) <= MAX_EXACT_INTEGER)


def encode_json(value: Any) -> Any:
    """Convert a column name, level or label for JSON. Unsupported types become strings."""
    value = value.item() if isinstance(value, np.generic) and value.dtype.kind in "biuf" else value
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def declare_inputs(schema: Schema, graph_names: Iterable[str]) -> list[ColumnInput]:
    """Create one input per input column, named after the column.

    Underscores are appended where needed: ONNX names must be unique, and "" denotes no input.
    `graph_names` are the names of the graph's output and of its other inputs.
    """
    columns = schema.input_schema.column_names
    requested = [
        str(encode_json(column)).encode(errors="backslashreplace").decode() for column in columns
    ]
    used_names, reserved, inputs, dates = {"", *graph_names}, set(requested), [], set(schema.dates)
    for j, (column, name) in enumerate(zip(columns, requested, strict=True)):
        while name in used_names or (name != requested[j] and name in reserved):
            name += "_"
        used_names.add(name)
        inputs.append(ColumnInput(name, column, schema.categories_by_column.get(j), j in dates))
    return inputs


def read_inputs(graph: Graph, inputs: list[ColumnInput]) -> str:
    """Add nodes that encode `inputs` as a float64 [rows, columns] matrix, as `read_matrix` does.

    A missing value in an ordered column is encoded as `ORDERED_MISSING_CODE`.
    """
    columns = (
        graph("Unsqueeze", read_input(graph, column_input), graph.add_sizes([1]))
        for column_input in inputs
    )
    return graph("Concat", *columns, axis=1)


def read_input(graph: Graph, column_input: ColumnInput) -> str:
    if (categories := column_input.categories) is None:
        return column_input.name
    if column_input.is_text:
        return encode_text(graph, column_input.name, list_text_codes(categories))
    # `Categories.encode` determines the code of each variant, so the graph matches jaxnb.
    codes = {
        value: categories.encode(value)
        for level in column_input.levels
        for value in generate_numeric_variants(level)
    }
    exact = {
        next(generate_numeric_variants(level)): float(code)
        for code, level in enumerate(column_input.levels)
    }
    codes = exact | {value: code for value, code in codes.items() if not math.isnan(code)}
    keys = numpy_helper.from_array(np.array(list(codes), np.float64))
    encoded = add_label_encoder(graph, column_input.name, list(codes.values()), keys_tensor=keys)
    missing_code = np.float64(get_missing_code(categories))
    return graph("Where", graph("IsNaN", column_input.name), missing_code, encoded)


def get_missing_code(categories: Categories) -> float:
    return ORDERED_MISSING_CODE if categories.ordered else float(categories.missing_code)


def list_text_codes(categories: Categories) -> dict[str, float]:
    """The code of each training value as text, and of its variants that jaxnb matches."""
    exact = {
        str(value): float(code)
        for code, level in enumerate(categories.non_missing_levels)
        for value in (level, *categories.get_original_values(code))
    }
    variants = dict.fromkeys(variant for text in exact for variant in generate_variants(text))
    codes = {text: categories.encode(text) for text in variants}
    missing = dict.fromkeys(("", *TRAILING_WHITESPACE), get_missing_code(categories))
    return exact | {text: code for text, code in codes.items() if not math.isnan(code)} | missing


def generate_variants(text: str) -> Iterator[str]:
    """Yield common variants of `text`, since ONNX has no Unicode normalization or replacement."""
    for cased in (text, text.lower(), text.upper(), text.title(), text.capitalize()):
        yield from (cased, unicodedata.normalize("NFD", cased))
    yield from (text.replace(" ", separator) for separator in WORD_SEPARATORS)
    yield from (text + suffix for suffix in TRAILING_WHITESPACE)
    if (timestamp := text.removesuffix("+00:00")) != text:
        yield from (timestamp, timestamp.replace("T", " "), timestamp.removesuffix("T00:00:00"))


def encode_text(graph: Graph, values: str, codes: dict[str, float]) -> str:
    """Match the single-spaced keys of `codes` word by word, and the other keys verbatim.

    Runtimes differ in which characters StringSplit treats as whitespace.
    """
    spaced = {text: code for text, code in codes.items() if text == " ".join(text.split())}
    verbatim = {text: code for text, code in codes.items() if text not in spaced}
    n_words = min(max(text.count(" ") + 1 for text in spaced), MAX_SPLIT_WORDS)
    padded = {text + " " * (n_words - text.count(" ")): code for text, code in spaced.items()}
    by_words = look_up_text(graph, normalize_whitespace(graph, values, n_words), padded)
    by_text = look_up_text(graph, values, verbatim)
    return graph("Where", graph("IsNaN", by_text), by_words, by_text)


def look_up_text(graph: Graph, values: str, codes: dict[str, float]) -> str:
    keys = [text.encode(errors="surrogatepass") for text in codes]
    return add_label_encoder(graph, values, list(codes.values()), keys_strings=keys)


def generate_numeric_variants(level: Any) -> Iterator[float]:
    """Yield `level` as a float, and its values after a round trip through float32."""
    yield float(level)
    with np.errstate(over="ignore"):
        yield from (float(np.float32(level)), float(f"{level:.7g}"))


def normalize_whitespace(graph: Graph, values: str, n_words: int) -> str:
    """Join the first `n_words` words and the remainder with single spaces.

    An absent word is the empty string, and keeps its separator. Training normalizes whitespace, so
    without this step, input with extra spaces would be encoded as unseen levels.
    """
    # An extra row with the maximum word count gives the StringSplit output a fixed width.
    sentinel_row = np.array([" ".join("x" * (n_words + 1))], object)
    words, _ = graph.add_node(
        "StringSplit", [graph("Concat", values, sentinel_row, axis=0)], 2, maxsplit=n_words
    )
    words = graph("Slice", words, graph.add_sizes([0]), graph.add_sizes([-1]))
    joined = graph("Gather", words, graph.add_size(0), axis=1)
    for index in range(1, n_words + 1):
        spaced = graph("StringConcat", joined, np.array(" ", object))
        joined = graph(
            "StringConcat", spaced, graph("Gather", words, graph.add_size(index), axis=1)
        )
    return joined


def add_label_encoder(graph: Graph, input_name: str, codes: list[float], **keys: Any) -> str:
    values, default = (
        numpy_helper.from_array(np.array(array, np.float64)) for array in (codes, [np.nan])
    )
    return graph(
        "LabelEncoder",
        input_name,
        domain=ML_DOMAIN,
        values_tensor=values,
        default_tensor=default,
        **keys,
    )
