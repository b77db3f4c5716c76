"""Finds the texts or the pictures in a data set, for a model that reads nothing else."""

import dataclasses
from typing import Any, Literal

import numpy as np

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Caution, Note
from robust_clip.data.dataset import Dataset
from robust_clip.data.features import column_kinds, columns, roles, tables
from robust_clip.data.features.column_kinds import LeftOut
from robust_clip.data.features.columns import Encoding
from robust_clip.data.hints import Hints
from robust_clip.data.pictures.files import Pictures
from robust_clip.data.tables.table import Table, as_texts


def find(
    dataset: Dataset, hints: Hints, kind: Literal["text", "picture"], notes: list[Note]
) -> Encoding | None:
    """An encoding that names the columns to read, if this is a table. None if it has no `kind`."""
    table = dataset.train.store
    if not isinstance(table, Table):
        return {} if kind == "picture" and _are_pictures(table) else None
    declared = roles.declared(table, hints)
    free = [name for name in table.columns if name not in declared.left_out]
    if kind == "picture":
        names = list(filter(None, [tables.picture_column(table, declared)]))
    else:
        names = _text_columns(table, [name for name in free if name not in declared.categorical])
    if not names:
        return None
    notes += [*table.notes, f"The {kind}s are in {listing(map(repr, names))}."]
    if unused := [name for name in free if name not in names]:
        notes.append(f"These columns are not read with them: {listing(map(repr, unused))}.")
    ids = [name for name, why in declared.left_out.items() if why == LeftOut.DECLARED_ID]
    ids = [name for name in ids if name not in declared.ignored]
    ids += [name for name in unused if column_kinds.ID_NAME.search(name.strip())]
    if kind == "picture":
        ids += names
    return {
        "columns": [{"name": name, "type": kind} for name in names],
        "id": next(iter(ids), None),
    }


def describe(examples: Any) -> str:
    """What some data holds, for a message that says what it lacks."""
    if isinstance(examples, Table):
        return (
            f"{examples.source} has {listing(map(repr, examples.columns))}. If it is one of these, "
            "name the others in --ignore."
        )
    if isinstance(examples, Pictures):
        return "This data is pictures."
    return f"This data is arrays of {examples.dtype}, each of shape {examples.shape[1:]}."


def ids_of(examples: Any, encoding: Encoding) -> tuple[str, list[str]] | None:
    name = encoding.get("id")
    if not isinstance(examples, Table) or name not in examples.columns:
        return None
    return name, as_texts(examples.columns[name]).tolist()


def texts_of(examples: Any, encoding: Encoding, notes: list[Note], source: str) -> list[str]:
    if not isinstance(examples, Table):
        raise InputError(f"{source} does not suit this model, which reads text.")
    texts = tables.texts_of(columns.find(examples, encoding), encoding)
    if blank := [row for row, text in enumerate(texts) if not text.strip()]:
        notes.append(Caution(f"{examples.source} has no text in {examples.place(blank)}."))
    return texts


def pictures_of(examples: Any, encoding: Encoding, source: str) -> Any:
    """A list of files or images, or rows of bytes."""
    if isinstance(examples, Table) and encoding.get("columns"):
        files = tables.pictures_of(columns.find(examples, encoding), encoding)
        if blank := [row for row, file in enumerate(files) if file is None]:
            raise InputError(f"{examples.source} names no picture in {examples.place(blank)}.")
        return files
    if isinstance(examples, Table) or not _are_pictures(examples):
        raise InputError(f"{source} does not suit this model, which reads pictures of bytes.")
    if isinstance(examples, Pictures) and not examples.files:
        raise InputError(f"{source} holds no images.")
    return examples.files if isinstance(examples, Pictures) else examples


def _are_pictures(examples: Any) -> bool:
    if isinstance(examples, Pictures):
        return True
    shape = examples.shape
    return len(shape) == 4 and shape[-1] in (1, 3, 4) and examples.dtype == np.uint8


def _text_columns(table: Table, names: list[str]) -> list[str]:
    """The columns of prose. Failing that, the only one of words, however short or repeated."""
    quiet = dataclasses.replace(table, notes=[])
    numerals = {name: table.numerals(name) for name in names}
    kinds = {name: column_kinds.decide(quiet, name, numerals[name], ".", False) for name in names}
    if prose := [name for name, kind in kinds.items() if kind == LeftOut.TEXT]:
        return prose
    words = [
        name
        for name, kind in kinds.items()
        if kind != LeftOut.FILE_NAMES and not column_kinds.ID_NAME.search(name.strip())
        if np.mean(np.isnan(numerals[name].read(".")) & ~numerals[name].blank) > 0.5
    ]
    return words if len(words) == 1 else [name for name in words if name.lower() == "text"]
