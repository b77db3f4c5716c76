"""The one step from what a reader found to features. Its `encoding` is stored with a model."""

# Each kind's module is imported on demand: pandas would add a second to every start.
# ruff: noqa: PLC0415

import dataclasses
from typing import Any

import numpy as np

from robust_clip._errors import InputError
from robust_clip.data import arrays, sources
from robust_clip.data.dataset import Dataset, Rows, Split

Encoding = dict[str, Any]
Ids = tuple[str, list[str]] | None


def load(
    source: Any,
    data_dir: str | None = None,
    label: str | None = None,
    clean_label: str | None = None,
) -> Dataset:
    """Reads a data set, and learns its encoding."""
    return encode(sources.read(source, data_dir, label, clean_label))


def load_features(
    source: Any, data_dir: str | None, encoding: Encoding, example_shape: tuple[int, ...]
) -> tuple[Split, list[str], Ids]:
    """New examples, encoded as a model's training data was; notes; and any file names."""
    notes: list[str] = []
    columns = [column["name"] for column in encoding.get("columns", ())]
    examples = sources.read_examples(source, data_dir, columns, notes)
    x = apply(examples, encoding, example_shape, notes, source if isinstance(source, str) else "x")
    return Split.whole(x, np.zeros(x.shape[0], np.int32)), notes, getattr(examples, "ids", None)


def encode(dataset: Dataset, like: tuple[Encoding, tuple[int, ...]] | None = None) -> Dataset:
    """The data set as features: under a new encoding, or under a stored one and its shape."""
    notes, encoding, ids = list(dataset.notes), dataset.encoding, dataset.ids
    x, test = dataset.train.store, dataset.test and dataset.test.store
    if like:
        x = apply(x, *like, notes, "The data")
        encoding = like[0] | {"text_labels": encoding.get("text_labels", False)}
    elif hasattr(x, "columns"):
        x, learnt, ids = _learn_table(dataset, notes)
        encoding = encoding | learnt
    elif hasattr(x, "files"):
        x, test = _learn_pictures(x, test, notes)
    encoding = encoding | {"dtype": x.dtype.name}
    if dataset.test is not None:
        test = apply(test, encoding, x.shape[1:], notes, "The test split")
    return dataclasses.replace(
        dataset,
        train=dataclasses.replace(dataset.train, store=x),
        test=None if dataset.test is None else dataclasses.replace(dataset.test, store=test),
        notes=tuple(notes),
        encoding=encoding,
        ids=ids,
    )


def apply(
    examples: Any, encoding: Encoding, shape: tuple[int, ...], notes: list[str], source: str
) -> Rows:
    """The features of a table, of pictures or of arrays, under an encoding already learnt."""
    is_table, trained_on_table = hasattr(examples, "columns"), encoding.get("kind") == "table"
    if is_table != trained_on_table:
        need = "a table with the same columns" if trained_on_table else "arrays or images"
        raise InputError(f"{source} does not suit this model, which needs {need}.")
    x = examples
    if is_table:
        from robust_clip.features import columns

        x = columns.apply(examples, encoding)
        notes += examples.notes
    elif hasattr(examples, "files"):
        from robust_clip.features import pictures

        if not examples.files or len(shape) != 3 or shape[-1] not in (1, 3):
            raise InputError(f"{source} holds no images, or the model was not trained on images.")
        if encoding.get("dtype", "uint8") != "uint8":
            raise InputError("This model was trained on arrays of floats; give it the same.")
        x = pictures.read_images(examples.files, shape)
    arrays.check_shape(x, shape, source)
    return x


def _learn_table(dataset: Dataset, notes: list[str]) -> tuple[np.ndarray, Encoding, Ids]:
    from robust_clip.data.table import as_texts
    from robust_clip.features import columns

    table, unlabelled = dataset.train.store, dataset.unlabelled
    # A row of totals or units has no label, and must not decide what a column is.
    x, encoding = columns.learn(table.take(dataset.train.rows) if unlabelled.size else table)
    notes += table.notes
    if unlabelled.size:
        rest = dataclasses.replace(table.take(unlabelled), notes=[])
        x = np.concatenate([x, columns.apply(rest, encoding, strict=False)])
        x = x[np.argsort(np.concatenate([dataset.train.rows, unlabelled]))]
    name = encoding["id"]
    return x, encoding, (name, as_texts(table.columns[name]).tolist()) if name else None


def _learn_pictures(train: Any, test: Any, notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    from robust_clip.features import pictures

    size = pictures.common_size(train.files, notes)
    x = pictures.read_images(train.files + (test.files if test else []), (*size, 3))
    if (x == x[..., :1]).all():
        x = np.ascontiguousarray(x[..., :1])
    return x[: len(train.files)], x[len(train.files) :]
