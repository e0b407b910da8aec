"""Convert a pandas, Polars, PyArrow or NumPy column to a NumPy array, or factorize it."""

import sys
from typing import Any

import numpy as np

from jaxnb.tables.values import MAX_EXACT_INTEGER, Factorized, factorize_values

HASHING_MIN_ROWS = 256
ARROW_VIEW_TYPES = ("string_view", "binary_view")


def get_library_name(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def read_column(column: Any) -> np.ndarray:
    """Return the values of `column`, with NaN, NaT or None for the missing ones.

    Nulls are dropped before the conversion and reinserted afterwards, because each library
    represents them differently, and some conversions lose them or alter the other values.
    """
    column = unwrap_pandas_column(column)
    library = get_library_name(column)
    if library == "pyarrow":
        return read_arrow(column)
    if library == "polars":
        return read_polars(column)
    if library == "pandas" and hasattr(column, "categories"):
        return read_categorical(column)
    if library == "pandas" and (missing_mask := np.asarray(column.isna())).any():
        return insert_missing_values(read_array(column[~missing_mask]), missing_mask)
    return read_array(column)


def unwrap_pandas_column(column: Any) -> Any:
    """Return the backing array of a pandas `column`, which may be an Arrow array."""
    if get_library_name(column) != "pandas":
        return column
    array = getattr(column, "array", column)
    is_arrow = isinstance(array, sys.modules["pandas"].arrays.ArrowExtensionArray)
    return array.__arrow_array__() if is_arrow else array


def read_array(values: Any) -> np.ndarray:
    """Convert `values` of any rank to a native-endian array; masked entries become missing."""
    array = np.asarray(values)
    if array.dtype.kind in "US" and isinstance(values, list | tuple):
        # The default conversion has cast any numbers and NaN to strings.
        return np.asarray(values, object)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if isinstance(values, np.ma.MaskedArray) and (missing_mask := np.ma.getmaskarray(values)).any():
        return insert_missing_values(array[~missing_mask], missing_mask)
    return array


def read_categorical(column: Any) -> np.ndarray:
    levels, missing_mask = column.categories, column.codes < 0
    codes = column.codes[~missing_mask]
    # If `codes` is much shorter than `levels`, convert only the referenced levels.
    is_short = HASHING_MIN_ROWS * len(codes) < len(levels)
    present_values = (
        read_column(levels.take(codes)) if is_short else read_column(levels).take(codes)
    )
    return (
        insert_missing_values(present_values, missing_mask)
        if missing_mask.any()
        else present_values
    )


def read_arrow(column: Any) -> np.ndarray:
    column = decode_arrow_column(column)
    if column.null_count:
        missing_mask = column.is_null().to_numpy(zero_copy_only=False)
        return insert_missing_values(read_arrow(column.drop_null()), missing_mask)
    # pandas stores periods and intervals as Arrow extension types.
    if getattr(column.type, "extension_name", "").startswith("pandas."):
        return read_column(column.to_pandas()) if len(column) else np.empty(0)
    return column.to_numpy(zero_copy_only=False)


def decode_arrow_column(column: Any) -> Any:
    """Decode dictionary and view layouts, which some Arrow compute functions do not support."""
    if hasattr(column.type, "index_type"):
        chunks = getattr(column, "chunks", [column])
        values = [decode_arrow_column(chunk.dictionary).take(chunk.indices) for chunk in chunks]
        return sys.modules["pyarrow"].chunked_array(values or [[]])
    name = str(column.type)
    return (
        column.cast(f"large_{name.removesuffix('_view')}") if name in ARROW_VIEW_TYPES else column
    )


def read_polars(column: Any) -> np.ndarray:
    if column.dtype.is_nested():
        return np.fromiter(column.to_list(), object)
    if column.null_count() == len(column):
        return np.full(len(column), np.nan)
    if column.null_count():
        column = column.alias("")  # Polars would interpret a name such as ^a$ as a regex.
        return insert_missing_values(read_polars(column.drop_nulls()), column.is_null().to_numpy())
    return np.array(column.to_list()) if is_128_bit_integer(column.dtype) else column.to_numpy()


def is_128_bit_integer(dtype: Any) -> bool:
    """Whether `dtype` is a Polars 128-bit integer type, which NumPy does not support."""
    return type(dtype).__name__.endswith("Int128")


def insert_missing_values(present_values: np.ndarray, missing_mask: np.ndarray) -> np.ndarray:
    kind = present_values.dtype.kind
    if (
        kind in "iu"
        and present_values.min(initial=0) >= -MAX_EXACT_INTEGER
        and present_values.max(initial=0) <= MAX_EXACT_INTEGER
    ):
        # Larger integers would lose precision in float64.
        kind, present_values = "f", present_values.astype(float)
    array = np.full(missing_mask.shape, None, present_values.dtype if kind in "fMm" else object)
    array[~missing_mask] = present_values
    return array


def factorize_column(column: Any) -> Factorized:
    """Factorize `column`, with its library's hash table from `HASHING_MIN_ROWS` rows on."""
    column = unwrap_pandas_column(column)
    if getattr(getattr(column, "dtype", None), "tz", None) and hasattr(column, "tz_convert"):
        column = column.tz_convert(None)  # Convert to naive UTC, as NumPy has no time zones.
    if len(column) >= HASHING_MIN_ROWS and (hashed := hash_column(column)):
        return Factorized(read_column(hashed.distinct), hashed.codes)
    return factorize_values(read_column(column))


def hash_column(column: Any) -> Factorized | None:
    """Factorize `column` with its library, or return None if NumPy is equally fast.

    The distinct values are returned as a column of the same library.
    """
    library = get_library_name(column)
    if library == "pyarrow" and str((column := decode_arrow_column(column)).type) in (
        "string",
        "large_string",
    ):
        chunks = sys.modules["pyarrow"].chunked_array(column.dictionary_encode("encode"))
        codes = [chunk.indices.to_numpy() for chunk in chunks.chunks]
        return Factorized(chunks.chunks[-1].dictionary, np.concatenate(codes))
    if library == "polars" and type(column.dtype).__name__ in ("String", "Categorical", "Enum"):
        text = column.alias("").cast(str).fill_null("")
        distinct = text.unique(maintain_order=True)
        return Factorized(
            distinct, text.replace_strict(distinct, np.arange(len(distinct))).to_numpy()
        )
    pd = sys.modules.get("pandas")
    is_pandas_compatible = library == "pandas" or type(column) is np.ndarray
    if (
        pd
        and is_pandas_compatible
        and (column.dtype.kind == "O" or column.dtype in (np.int64, np.float64))
    ):
        codes, distinct = pd.factorize(column, use_na_sentinel=False)
        return Factorized(distinct, codes)
    return None


def get_column_dtype(column: Any) -> Any:
    return getattr(column, "dtype", getattr(column, "type", None))


def is_categorical(column: Any) -> bool:
    """Whether `column` has a categorical dtype in pandas, Polars or PyArrow."""
    return str(get_column_dtype(column)).lower().startswith(("categor", "enum", "dictionary"))


def get_ordered_levels(column: Any) -> np.ndarray | None:
    """Return all levels of an ordered categorical `column` in order, or None for other dtypes."""
    column = unwrap_pandas_column(column)
    dtype = get_column_dtype(column)
    if not (getattr(dtype, "ordered", False) or type(dtype).__name__ == "Enum"):
        return None
    if get_library_name(column) != "pyarrow":
        return read_column(dtype.categories)
    return np.concatenate([read_column(chunk.dictionary) for chunk in column.chunks])
