"""Arrays and DataFrames that a Python caller already holds."""

# A caller with a DataFrame has imported pandas, and the others need not wait for it.
# ruff: noqa: PLC0415

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip.data import records
from robust_clip.data.dataset import Dataset, Examples, Layout
from robust_clip.data.datasets import Request, arrays

_NAMES = ("x_train", "y_train", "x_test", "y_test")


class _Held(arrays.Arrays):
    def __init__(self, named: Mapping[str, object], as_given: bool = False) -> None:
        self.source, self.notes, self.layout = "the dataset", [], Layout("array", as_given=as_given)
        self.names, self._named = sorted(named), named

    def features(self, name: str) -> Examples:
        if not is_frame(self._named[name]):
            return super().features(name)
        from robust_clip.data.tables import frames

        self.layout = dataclasses.replace(self.layout, kind="table")
        return frames.from_frame(name, self._named[name])

    def labels_and_shares(self, name: str, count: int) -> tuple[list[str], np.ndarray | None]:
        texts, shares = super().labels_and_shares(name, count)
        if shares is None and _is_text(self._named[name]):
            self.layout = dataclasses.replace(self.layout, text_labels=True)
        return texts, shares

    def as_given(self, name: str) -> object:
        return self._named[name]

    def _read(self, name: str, mapped: bool) -> np.ndarray:
        if isinstance(value := self._named[name], Mapping) and mapped:
            return records.from_dict(value, name)
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"{name} cannot be made an array: {error}") from error
        if array.dtype.hasobject and not mapped:
            from robust_clip.data.tables.table import cell_text

            return np.array(list(map(cell_text, array.ravel()))).reshape(array.shape)
        return array


def is_frame(value: object) -> bool:
    """Whether it is a table of pandas, polars or Arrow."""
    kinds = ("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "Table")
    return any(
        isinstance(value, getattr(sys.modules.get(module), name, ())) for module, name in kinds
    )


def load(data: object, request: Request) -> Dataset:
    """A DataFrame with a label column, a tuple of arrays, or a mapping named as an npz is."""
    if not request.labelled:
        new = _Held({"x": _as_trained(data, list(request.columns))}, request.layout.as_given)
        return Dataset.without_labels(new.features("x"), new.notes)
    if is_frame(data):
        from robust_clip.data.datasets.table_file import to_dataset, to_split
        from robust_clip.data.tables import frames

        if request.split:
            source = f"{request.split}_data"
            return to_split(frames.from_frame(source, data, request.label_names), request)
        frame, label = frames.as_pandas(data), request.label or "label"
        table = frames.from_frame("The DataFrame", frame, [label])
        dataset = to_dataset(table, label, request.clean_label)
        is_text = dataset.soft_labels is None and has_text_labels(frame, [label])
        layout = dataclasses.replace(dataset.layout, text_labels=is_text)
        return dataclasses.replace(dataset, layout=layout)
    held = as_arrays(data, request)
    if request.split:
        held.source = f"the {request.split} data"
        return arrays.read_split(held, request)
    return arrays.read_arrays(held, request.label, request.clean_label)


def as_arrays(data: object, request: Request) -> arrays.Arrays:
    """A tuple or a mapping, as if it were an npz file."""
    if isinstance(data, tuple | list):
        if len(data) == 2 and all(isinstance(part, tuple) and len(part) == 2 for part in data):
            data = (*data[0], *data[1])
        if len(data) in (2, 4):
            data = dict(zip(_NAMES, data, strict=False))
    if not isinstance(data, Mapping):
        keyword = f"{request.split}_data" if request.split else "dataset"
        raise InputError(
            f"{keyword} must be a name, a path, a DataFrame with a label column, (x, y), (x, y, "
            f"x_test, y_test), or a mapping with {', '.join(_NAMES)}; got a {type(data).__name__}."
        )
    return _Held(data, request.layout.as_given)


def has_text_labels(frame: Any, names: Sequence[str]) -> bool:
    """Whether any of these columns of a pandas DataFrame holds text."""
    return any(name in frame and _is_text(frame[name]) for name in names)


def has_validation(data: object) -> bool:
    return isinstance(data, Mapping) and _Held(data).has_validation


def _as_trained(x: Any, columns: list[str]) -> object:
    """For a model of a table, an array holds the columns that it uses, in order."""
    if is_frame(x):
        return x if columns else np.asarray(x)
    if columns and np.ndim(x) == 2 and np.shape(x)[1] == len(columns):
        import pandas as pd

        return pd.DataFrame(x, columns=columns).infer_objects()
    return x


def _is_text(labels: object) -> bool:
    return any(isinstance(value, str) for value in np.asarray(labels).ravel()[:100].tolist())
