"""Convert a dataset that was passed as a Python object to rows."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from plainrl.data import limits
from plainrl.errors import InputError


def convert_arrays(value: Any) -> Any:
    """Replace NumPy arrays and scalars with lists and Python scalars, at any depth."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: convert_arrays(item) for key, item in value.items()}
    return list(map(convert_arrays, value)) if isinstance(value, list) else value


def transpose_columns(columns: Mapping[str, Any]) -> list[Any]:
    values = [convert_arrays(column) for column in columns.values()]
    if not all(isinstance(column, list | tuple) and len(column) == len(values[0]) for column in values):
        raise InputError(
            f"a dict of columns needs lists of equal length under its keys ({', '.join(map(str, columns))}); "
            "pass a list of rows, or one split of a DatasetDict, such as dataset['train']"
        )
    return [dict(zip(columns, cells)) for cells in zip(*values)]


def collect_rows(dataset: Any) -> Any:
    """Return the rows of a DataFrame, an Arrow table, a dict of columns or an iterator, and any other value as it is.

    The result can be iterated repeatedly.
    """
    if hasattr(dataset, "notna") and hasattr(dataset, "columns"):  # pandas, whose missing value is NaN
        return convert_arrays(
            dataset.astype(object).where(dataset.notna(), None).rename(columns=str).to_dict("records")
        )
    if hasattr(dataset, "to_dicts"):  # Polars
        return dataset.to_dicts()
    if hasattr(dataset, "to_pylist"):  # Arrow
        return dataset.to_pylist()
    if isinstance(dataset, Mapping):
        return transpose_columns(dataset)
    if isinstance(dataset, Iterator):
        rows = list(islice(dataset, limits.MAX_ROW_COUNT + 1))
        limits.validate_row_count("the dataset's iterator", len(rows))
        return rows
    return dataset
