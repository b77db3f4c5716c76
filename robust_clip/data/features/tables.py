"""A whole table as features: its plain columns, then any embeddings, then sparse text."""

# Text and pictures need libraries that other tables need not wait for.
# ruff: noqa: PLC0415

import dataclasses
import pathlib
from typing import Any

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip.data.dataset import Dataset, MixedRows
from robust_clip.data.features import columns, leaks, roles
from robust_clip.data.features.column_kinds import LeftOut
from robust_clip.data.features.columns import Encoding
from robust_clip.data.hints import Hints
from robust_clip.data.tables.table import Table, as_texts

# A network takes the terms as dense inputs, where `fit` keeps them sparse.
_MOST_TERMS = {True: 60_000, False: 8_000}


def encode(dataset: Dataset, hints: Hints, stored: Encoding | None, audit: bool) -> Dataset:
    """The training table under a new encoding, or under the one stored for this same table."""
    table, rows, unlabelled = dataset.train.store_as(Table), dataset.train.rows, dataset.unlabelled
    # A row of totals or units has no label, and must not decide what a column is.
    labelled = table.take(rows) if unlabelled.size else table
    found, labels = roles.declared(labelled, hints), dataset.train.labels
    leaking = roles.find_leaks(found, labelled, labels)
    if audit or not stored:  # A stored run keeps the columns that it began with.
        roles.leave_out_leaks(found, labelled, labels, leaking)
        if dataset.noisy_labels is not None:
            noisy = dataset.noisy_labels[rows]
            roles.leave_out_leaks(found, labelled, noisy, roles.find_leaks(found, labelled, noisy))
    if audit:
        _add_groups(found, labelled, labels, stored)
    encoding = stored or _learn(labelled, found, hints, audit) | {"groups": found.groups}
    if missing := [c["name"] for c in encoding["columns"] if c["name"] not in table.columns]:
        raise table.lacks(missing[0], "The stored run was begun with it.")
    perfect = [column["name"] for column in encoding["columns"] if column["name"] in leaking]
    x = columns.apply(labelled, encoding, new_rows=False)
    if unlabelled.size:
        rest = dataclasses.replace(table.take(unlabelled), notes=[])
        x = np.concatenate([x, columns.apply(rest, encoding, new_rows=False)])
        x = x[np.argsort(np.concatenate([rows, unlabelled]))]
    name, weights = encoding["id"], None
    if found.weight:
        weights = np.ones(len(table))
        weights[rows] = roles.weights(labelled, found.weight)
    store, shown = _with_media(x, table, encoding), set(table.columns) - set(found.ignored)
    return dataclasses.replace(
        dataset,
        train=dataclasses.replace(dataset.train, store=store),
        notes=(*dataset.notes, *table.notes),
        encoding=dataset.encoding | encoding,
        ids=(name, as_texts(table.columns[name]).tolist()) if name in shown else None,
        groups=tuple(roles.codes_of(table.columns[name]) for name in found.groups),
        weights=weights,
        perfect=tuple(f"Column {name!r}" for name in perfect),
    )


def apply(table: Table, encoding: Encoding) -> Any:
    """The features of new rows."""
    table = columns.find(table, encoding)
    return _with_media(columns.apply(table, encoding, new_rows=True), table, encoding)


def texts_of(table: Table, encoding: Encoding) -> list[str]:
    """Each row's free text, joined; or nothing if it has none."""
    parts = [as_texts(table.columns[name]).tolist() for name in _named(encoding, "text")]
    return ["\n".join(filter(None, row)) for row in zip(*parts, strict=True)]


def pictures_of(table: Table, encoding: Encoding) -> list[pathlib.Path | None]:
    """Each row's picture; or nothing if the table names none."""
    return [path for name in _named(encoding, "picture") for path in _paths(table, name)]


def _add_groups(
    found: roles.Roles, table: Table, labels: np.ndarray, stored: Encoding | None
) -> None:
    """A fit from before format 4 stores no groups, and keeps the folds that it began with."""
    if not stored or "groups" in stored:
        roles.add_groups(found, table, labels)
        return
    named = list(found.groups)
    roles.add_groups(found, table, labels, set_aside=False)
    unnamed = [name for name in table.columns if name not in named]
    found.groups = named + [
        name for name in unnamed if found.left_out.get(name) in ("groups", leaks.CLASS_ID)
    ]


def _learn(table: Table, found: roles.Roles, hints: Hints, audit: bool) -> Encoding:
    encoder = hints.encoder
    picture = encoder and picture_column(table, found)
    entries = [{"name": picture, "type": "picture"}] if picture else []
    encoding = columns.learn(table, found.left_out, found.categorical, bool(encoder), entries)
    if encoder and (texts := texts_of(table, encoding)):
        from robust_clip.data.features import embedding, ngrams

        encoding["ngrams"] = ngrams.learn(texts, _MOST_TERMS[audit])
        # One named model cannot serve both, so with pictures it is theirs.
        asked = "auto" if picture and encoder != "none" else encoder
        encoding["text_encoder"] = embedding.choose(asked, texts, table.notes, hints)
        if encoding["text_encoder"] and not audit:  # Losses are compared on the frozen features.
            encoding["ngrams"] = {}
    if encoder and picture:
        from robust_clip.data.features import embedding
        from robust_clip.data.pictures import pixels

        files = [path for path in _paths(table, picture) if path]
        encoding["range"] = pixels.survey(files, table.notes)[1]
        encoding["picture_encoder"] = embedding.choose(encoder, None, table.notes, hints)
    return encoding


def _with_media(x: np.ndarray, table: Table, encoding: Encoding) -> Any:
    if not (texts := texts_of(table, encoding)) and not encoding.get("picture_encoder"):
        return x
    from robust_clip.data.features import embedding, ngrams

    parts = [x]
    if encoder := encoding.get("picture_encoder"):
        if not any(files := pictures_of(table, encoding)):
            raise InputError(f"{table.source} names no picture.")
        parts.append(embedding.of_pictures(files, encoder, encoding["range"]))
    if encoder := encoding.get("text_encoder"):
        parts.append(embedding.of_texts(texts, encoder, table.notes))
    x = np.concatenate([part for part in parts if part.size] or [x], 1)
    if not x.size and not encoding.get("ngrams"):
        raise InputError(f"{table.source} has too little text to learn from.")
    return MixedRows(x, ngrams.apply(texts, encoding["ngrams"])) if encoding.get("ngrams") else x


def _named(encoding: Encoding, kind: str) -> list[str]:
    return [column["name"] for column in encoding["columns"] if column["type"] == kind]


def picture_column(table: Table, found: roles.Roles) -> str | None:
    """The first column of which most cells name pictures that exist."""
    from robust_clip.data.pictures.files import IMAGE_NAME

    for name, cells in table.columns.items():
        free = (
            cells.dtype.kind != "f"
            and found.left_out.get(name, LeftOut.DECLARED_ID) == LeftOut.DECLARED_ID
        )
        sample = [text.strip() for text in cells[:200] if text.strip()] if free else []
        if sample and all(map(IMAGE_NAME.fullmatch, sample)):
            if 2 * sum(_locate(table, text).is_file() for text in sample) > len(sample):
                return name
            table.notes.append(
                f"Column {name!r} names pictures, but {_locate(table, sample[0])} does not exist. "
                "To use them, give their paths from the table's folder."
            )
    return None


def _paths(table: Table, name: str) -> list[pathlib.Path | None]:
    texts = as_texts(table.columns[name]).tolist()
    paths = [_locate(table, text.strip()) if text.strip() else None for text in texts]
    if absent := [row for row, path in enumerate(paths) if path and not path.is_file()]:
        raise InputError(f"{table.source}, {table.place(absent)}: there is no {paths[absent[0]]}.")
    return paths


def _locate(table: Table, text: str) -> pathlib.Path:
    """A path is from the table's folder, or else from the working directory."""
    path = pathlib.Path(text.replace("\\", "/"))
    beside = pathlib.Path(table.source).parent / path
    return path if path.is_file() and not beside.is_file() else beside
