"""Arrays and DataFrames that a Python caller already holds."""

# A caller with a DataFrame has imported pandas, and the others need not wait for it.
# ruff: noqa: PLC0415

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Note
from robust_clip.data import records
from robust_clip.data.dataset import Dataset
from robust_clip.data.datasets import arrays

_NAMES = ("x_train", "y_train", "x_test", "y_test")


class _Held(arrays.Arrays):
    def __init__(self, named: Mapping[str, Any], as_given: bool = False) -> None:
        self.path, self.notes, self.encoding = "the dataset", [], arrays.encoding(as_given)
        self.names, self._named = sorted(named), named

    def features(self, name: str) -> Any:
        if not is_frame(self._named[name]):
            return super().features(name)
        from robust_clip.data.tables import frames

        self.encoding["kind"] = "table"
        return frames.from_frame(name, self._named[name])

    def labels(self, name: str, count: int) -> list[str]:
        self.encoding |= _label_type(self._named[name])
        return super().labels(name, count)

    def _read(self, name: str, mapped: bool) -> np.ndarray:
        if isinstance(self._named[name], Mapping) and mapped:
            return records.from_dict(self._named[name], name)
        try:
            array = np.asarray(self._named[name])
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"{name} cannot be made an array: {error}") from error
        if array.dtype.hasobject and not mapped:
            from robust_clip.data.tables.table import cell_text

            return np.array(list(map(cell_text, array.ravel()))).reshape(array.shape)
        return array


def is_frame(value: Any) -> bool:
    """Whether it is a table of pandas, polars or Arrow."""
    kinds = ("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "Table")
    return any(
        isinstance(value, getattr(sys.modules.get(module), name, ())) for module, name in kinds
    )


def read(data: Any, label: str | None, clean_label: str | None, as_given: bool = False) -> Dataset:
    """A DataFrame with a label column, a tuple of arrays, or a mapping named as an npz is."""
    if is_frame(data):
        from robust_clip.data.tables import frames, table

        label = label or "label"
        dataset = table.to_dataset(
            frames.from_frame("The DataFrame", data, [label]), label, clean_label
        )
        data = frames.as_pandas(data)
        typed = _label_type(data[label]) if label in data else {}
        return dataclasses.replace(dataset, encoding=dataset.encoding | typed)
    if isinstance(data, tuple | list):
        if len(data) == 2 and all(isinstance(part, tuple) and len(part) == 2 for part in data):
            data = (*data[0], *data[1])
        if len(data) in (2, 4):
            data = dict(zip(_NAMES, data, strict=False))
    if not isinstance(data, Mapping):
        raise InputError(
            "dataset must be a name, a path, a DataFrame with a label column, (x, y), (x, y, "
            f"x_test, y_test), or a mapping with {', '.join(_NAMES)}; got a {type(data).__name__}."
        )
    return arrays.read_arrays(_Held(data, as_given), label, clean_label)


def read_examples(x: Any, columns: list[str], notes: list[Note], as_given: bool = False) -> Any:
    """New examples. For a model of a table, an array holds the columns that it uses, in order."""
    if is_frame(x) and not columns:
        x = np.asarray(x)
    elif columns and np.ndim(x) == 2 and not is_frame(x) and np.shape(x)[1] == len(columns):
        import pandas as pd

        x = pd.DataFrame(x, columns=columns).infer_objects()
    held = _Held({"x": x}, as_given)
    examples = held.features("x")
    notes += held.notes
    return examples


def _label_type(labels: Any) -> dict[str, Any]:
    """Classes are named by text, so this says whether the label "1" was given as text too."""
    values = np.asarray(labels).ravel()[:100].tolist()
    return {"text_labels": True} if any(isinstance(value, str) for value in values) else {}
