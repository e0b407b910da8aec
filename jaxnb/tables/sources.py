"""A common table interface for arrays, sparse matrices, data frames and lists of records."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxnb.backend.arrays import AnyArray, is_sparse, is_traced
from jaxnb.backend.execution import is_on_accelerator
from jaxnb.tables import sparse
from jaxnb.tables.columns import get_library_name, is_128_bit_integer, read_array, read_column
from jaxnb.tables.values import Factorized, are_numbers, factorize_values

NUMBER_TYPE = re.compile(r"u?int\d+|(half)?float\d*|double", re.IGNORECASE)


@dataclass(frozen=True)
class ArrayTable:
    """A dense or sparse numeric matrix, or a 2-D array of arbitrary values."""

    values: Any
    names: tuple[Hashable, ...] | None = None
    # The source records, if X was a list of mappings.
    records: Sequence[Mapping[Hashable, Any]] = ()

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape

    @cached_property
    def is_numeric(self) -> np.ndarray:
        if self.values.dtype == object:
            return np.fromiter(map(are_numbers, self.values.T), bool)
        return self.is_sparse | (self.values.dtype.kind in "iufV")  # bfloat16 has kind "V".

    @cached_property
    def is_sparse(self) -> np.ndarray:
        return np.full(self.shape[1], is_sparse(self.values))

    @cached_property
    def csc_matrix(self) -> Any:
        return self.values.tocsc()

    def get_column(self, column: int) -> np.ndarray:
        if is_sparse(self.values):
            return self.csc_matrix[:, [column]].toarray().ravel()
        return np.ascontiguousarray(self.values[:, column])

    def read_numbers(self, columns: np.ndarray) -> AnyArray:
        return cast_objects_to_float(self.select_columns(columns, None).values)

    def read_sparse_numbers(self, columns: np.ndarray) -> Any:
        return self.read_numbers(columns)

    def select_columns(
        self, columns: np.ndarray, names: tuple[Hashable, ...] | None
    ) -> "ArrayTable":
        is_all = is_identity_selection(columns, self.shape[1])
        return ArrayTable(self.values if is_all else self.values[:, columns], names)


@dataclass(frozen=True)
class FrameTable:
    """A table with one dtype per column: a pandas, Polars or PyArrow table or structured array."""

    frame: Any
    names: tuple[Hashable, ...] | None
    column_indices: np.ndarray  # The index of each selected column in `frame`.

    @classmethod
    def from_frame(cls, frame: Any) -> "FrameTable":
        if isinstance(frame, np.ndarray):
            names: Any = frame.dtype.names
        else:
            names = frame.column_names if get_library_name(frame) == "pyarrow" else frame.columns
        names = tuple(names.tolist() if hasattr(names, "tolist") else names)
        if len(set(names)) < len(names):
            ((name, _),) = Counter(names).most_common(1)
            raise ValueError(f"X has two columns named {name!r}. Rename or drop one of them.")
        return cls(frame, names, np.arange(len(names)))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.frame), len(self.column_indices)

    @cached_property
    def dtypes(self) -> Factorized:
        """The columns' dtypes, factorized so that each is inspected once even in a wide table."""
        frame = self.frame
        if isinstance(frame, np.ndarray):
            dtypes = [frame.dtype[j] for j in range(len(frame.dtype))]
        else:
            dtypes = frame.schema.types if get_library_name(frame) == "pyarrow" else frame.dtypes
        return factorize_values(np.fromiter(dtypes, object)[self.column_indices])

    @cached_property
    def is_numeric(self) -> np.ndarray:
        distinct, codes = self.dtypes
        is_numeric = np.fromiter(map(is_number_dtype, distinct), bool)[codes] | self.is_sparse
        is_object = np.array([isinstance(d, np.dtype) and d.kind == "O" for d in distinct], bool)
        for column in np.flatnonzero(is_object[codes]).tolist():
            is_numeric[column] = are_numbers(read_column(self.get_column(column)))
        return is_numeric

    @cached_property
    def is_sparse(self) -> np.ndarray:
        distinct, codes = self.dtypes
        return np.fromiter(map(sparse.is_sparse_dtype, distinct), bool)[codes]

    def get_column(self, column: int) -> Any:
        frame, j = self.frame, int(self.column_indices[column])
        # `_get_column_array` is about 10 times faster than `iloc`.
        if hasattr(type(frame), "_get_column_array"):
            return frame._get_column_array(j)
        if hasattr(type(frame), "iloc"):
            return frame.iloc[:, j].array
        if isinstance(frame, np.ndarray):
            return frame[frame.dtype.names[j]]
        return frame.column(j) if get_library_name(frame) == "pyarrow" else frame.to_series(j)

    def read_numbers(self, columns: np.ndarray) -> np.ndarray:
        frame, (dtype, *other_dtypes) = self.frame, self.dtypes.distinct
        is_primitive = isinstance(dtype, np.dtype) or get_library_name(dtype) == "polars"
        is_matrix = (
            is_primitive
            and not (other_dtypes or is_128_bit_integer(dtype))
            and hasattr(frame, "to_numpy")
        )
        if is_matrix and is_identity_selection(self.column_indices[columns], frame.shape[1]):
            values = read_array(frame.to_numpy())  # `to_numpy` often returns a view.
        else:
            values = np.stack(
                [cast_objects_to_float(read_column(self.get_column(j))) for j in columns.tolist()]
            ).T
        return cast_objects_to_float(values)

    def read_sparse_numbers(self, columns: np.ndarray) -> Any:
        return sparse.from_pandas([self.get_column(j) for j in columns.tolist()], self.shape[0])

    def select_columns(
        self, columns: np.ndarray, names: tuple[Hashable, ...] | None
    ) -> "FrameTable":
        return replace(self, names=names, column_indices=self.column_indices[columns])


Table: TypeAlias = ArrayTable | FrameTable


def is_identity_selection(columns: np.ndarray, n_columns: int) -> bool:
    return columns.tobytes() == np.arange(n_columns, dtype=columns.dtype).tobytes()


def cast_objects_to_float(numbers: np.ndarray) -> np.ndarray:
    return numbers.astype(float) if numbers.dtype == object else numbers


def is_number_dtype(dtype: Any) -> bool:
    kind = getattr(dtype, "kind", None)  # Only NumPy and pandas dtypes have this attribute.
    return kind in "iuf" if kind else bool(NUMBER_TYPE.fullmatch(str(dtype)))


def is_frame(X: Any) -> bool:
    cls = type(X)
    is_supported = (
        hasattr(cls, "iloc") or hasattr(cls, "to_series") or get_library_name(X) == "pyarrow"
    )
    return is_supported and hasattr(cls, "columns") and not hasattr(cls, "compute")


def open_table(X: Any, *, keep_on_device: bool = False) -> Table:
    """Wrap `X` as a `Table`.

    With `keep_on_device`, a float matrix on an accelerator is not copied to the host, except inside
    `jit`, where its values could not be validated on the device.
    """
    if (
        keep_on_device
        and is_on_accelerator(X)
        and X.ndim == 2
        and X.dtype.kind in "fV"
        and not is_traced(X[:0])
    ):
        return ArrayTable(X)
    if is_frame(X) or (isinstance(X, np.ndarray) and X.dtype.names and X.ndim == 1):
        return FrameTable.from_frame(X)
    if hasattr(type(X), "columns") or hasattr(type(X), "collect"):
        raise TypeError(f"X is a lazy {type(X).__name__}. Materialize it in memory first.")
    if isinstance(X, Sequence) and X and all(isinstance(row, Mapping) for row in X):
        names = tuple(dict.fromkeys(chain.from_iterable(X)))
        values = np.fromiter(chain.from_iterable(map(row.get, names) for row in X), object)
        return ArrayTable(values.reshape(len(X), len(names)), names, X)
    return open_array(X)


def take_rows(X: Any, rows: np.ndarray) -> Any:
    """Copy `rows` of the table or vector `X`, preserving its dtypes and column names."""
    if hasattr(type(X), "iloc") or get_library_name(X) == "pyarrow":
        return X.take(rows)
    if isinstance(X, Sequence):
        return [X[row] for row in rows]
    if is_sparse(X):
        return X.tocsr()[rows]
    return (
        X[rows]
        if get_library_name(X) == "polars" or is_on_accelerator(X)
        else np.asanyarray(X)[rows]
    )


def open_array(X: Any) -> ArrayTable:
    try:
        is_converted = is_sparse(X) or (isinstance(X, jax.Array) and is_traced(X))
        values: Any = X if is_converted else read_array(X)
    except ValueError as error:
        raise ValueError(
            f"X's rows differ in length ({error}). Pass one value per column in every row."
        ) from None
    if values.ndim == 0:
        raise TypeError(
            f"X is a {type(X).__name__}. Pass an array, a table, a list of dicts "
            "or a sparse matrix."
        )
    if values.ndim != 2:
        raise ValueError(
            f"X has shape {values.shape}, but must be [rows, columns]. Reshape your data: "
            "X.reshape(-1, 1) for one column, or X.reshape(1, -1) for one row."
        )
    if values.dtype.kind == "c":
        raise ValueError(
            "Complex data not supported in X. Pass the real and imaginary parts as "
            "separate columns."
        )
    return ArrayTable(values.tocsr() if is_sparse(values) else values)
