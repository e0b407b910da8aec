"""CSV reading and the related command-line options, shared by the examples."""

import csv
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd


def parse_with_csv_options(parser: ArgumentParser) -> Namespace:
    parser.add_argument("--sep", help="the field separator (default: inferred from the header)")
    parser.add_argument("--encoding", default="utf-8", help="the file's encoding")
    parser.add_argument("--drop", nargs="+", default=[], help="columns to ignore, such as an ID")
    parser.add_argument("--na", nargs="+", default=[], help="missing-value markers, such as ?")
    return parser.parse_args()


def read_table(path: str | Path, arguments: Namespace, **options: object) -> pd.DataFrame:
    """Read a CSV file, dropping empty rows and stripping whitespace from the column names."""
    table = pd.read_csv(
        path,
        sep=arguments.sep,
        engine="python",  # This engine infers the separator if `sep` is None.
        encoding=arguments.encoding,
        skipinitialspace=True,
        index_col=False,
        keep_default_na=False,  # "None" and "NA" can be valid categories.
        na_values=["", *arguments.na],
        **options,
    )
    return table.rename(columns=str.strip).dropna(how="all")


def read_labeled_table(path: str | Path, arguments: Namespace) -> tuple[pd.DataFrame, pd.Series]:
    table = read_table(path, arguments)
    for name in (arguments.target, *arguments.drop):
        if name not in table:
            raise ValueError(
                f"{path} has no column {name!r}. Its header has the columns {list(table)}. "
                "Pass one of them, remove any lines above the header, or pass the file's --sep."
            )
    # An unnamed column comes from a saved row index or from trailing separators.
    unnamed_columns = [name for name in table if name.startswith("Unnamed: ")]
    X = table.drop(columns=[arguments.target, *arguments.drop, *unnamed_columns])
    return X, table[arguments.target]


@contextmanager
def exit_on_input_error() -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        sys.exit(f"The file cannot be decoded ({error}). Pass its encoding as --encoding.")
    except (pd.errors.ParserError, csv.Error) as error:
        sys.exit(f"{error}\nRemove any lines above the header, or pass the file's --sep.")
    except (OSError, ValueError) as error:
        sys.exit(f"{error}\nSee --help for the options that drop a column or mark missing values.")
