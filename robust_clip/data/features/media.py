"""Finds the texts or the pictures among some examples."""

import dataclasses
import pathlib
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Caution, Note
from robust_clip.data.dataset import Dataset, Examples, Ids, Rows
from robust_clip.data.features import column_kinds, leaks, roles
from robust_clip.data.features.column_kinds import LeftOut, is_named_as_id
from robust_clip.data.features.columns import select
from robust_clip.data.features.featuriser import Column
from robust_clip.data.names import fold, is_named_as_label
from robust_clip.data.pictures.files import IMAGE_NAME, Pictures
from robust_clip.data.reading import Reading
from robust_clip.data.tables.table import Table, as_texts

_GIVES_LABELS = (
    "Column {!r} alone gives most labels. If it was made from them, or new rows will not have it, "
    "name the other column in --text."
)


def find(
    dataset: Dataset,
    reading: Reading,
    kind: Literal["text", "picture"],
    notes: list[Note],
    pairs: bool = True,
) -> list[Column] | None:
    """For a model that reads only `kind`: the columns of a table that hold it.

    The list is empty if the examples are pictures themselves, and None if they have no `kind`.
    With `pairs`, a column of short texts may be taken as one of two.
    """
    table = dataset.examples
    if not isinstance(table, Table):
        return [] if kind == "picture" and _are_pictures(table) else None
    declared = roles.declared(table, reading)
    free = [name for name in table.columns if name not in declared.left_out]
    if kind == "picture":
        names = list(filter(None, [picture_column(table, declared)]))
    else:
        undeclared = [name for name in free if name not in declared.categorical]
        names = declared.text or _text_columns(dataset, undeclared, pairs)
    if not names:
        return None
    notes += [*table.notes, f"The {kind}s are in {listing(map(repr, names))}."]
    if unused := [name for name in free if name not in names]:
        notes.append(f"These columns are not read with them: {listing(map(repr, unused))}.")
    if kind == "text" and len(names) == 2 and not declared.text:
        notes += [Caution(_GIVES_LABELS.format(n)) for n in names if _gives_labels(dataset, n)]
    return [Column(name, kind) for name in names]


def describe(examples: Examples) -> str:
    """What some data holds, for a message that says what it lacks."""
    if isinstance(examples, Table):
        return (
            f"{examples.source} has {listing(map(repr, examples.columns))}. If it is one of these, "
            "name it in --text, or name the others in --ignore."
        )
    if isinstance(examples, Pictures):
        return "This data is pictures."
    return f"This data is arrays of {examples.dtype}, each of shape {examples.shape[1:]}."


def ids_of(examples: Examples, name: str | None) -> Ids | None:
    if not isinstance(examples, Table) or name is None or name not in examples.columns:
        return None
    return name, as_texts(examples.columns[name]).tolist()


def texts_of(
    examples: Examples, columns: Sequence[Column], notes: list[Note], source: str
) -> list[str]:
    """Each row's text, for a model that reads nothing else. Several columns are joined."""
    return joined_texts(_with_text(examples, columns, notes, source), columns)


def pairs_of(
    examples: Examples, columns: Sequence[Column], notes: list[Note], source: str
) -> list[tuple[str, str]]:
    """Each row's two texts, for a model that reads nothing else."""
    first, second = texts_by_column(_with_text(examples, columns, notes, source), columns).values()
    return list(zip(first, second, strict=True))


def _with_text(
    examples: Examples, columns: Sequence[Column], notes: list[Note], source: str
) -> Table:
    if not isinstance(examples, Table):
        raise InputError(f"{source} does not suit this model, which reads text.")
    table = select(examples, columns)
    rows = zip(*texts_by_column(table, columns).values(), strict=True)
    if blank := [row for row, texts in enumerate(rows) if not any(map(str.strip, texts))]:
        notes.append(Caution(f"{examples.source} has no text in {examples.place(blank)}."))
    return table


def texts_by_column(table: Table, columns: Sequence[Column]) -> dict[str, list[str]]:
    return {c.name: as_texts(table.columns[c.name]).tolist() for c in columns if c.type == "text"}


def joined_texts(table: Table, columns: Sequence[Column]) -> list[str]:
    """Each row's free text, with a line break between columns. Empty if no column is text."""
    return joined(texts_by_column(table, columns).values())


def joined(columns: Iterable[Sequence[str]]) -> list[str]:
    return ["\n".join(filter(None, row)) for row in zip(*columns, strict=True)]


def pictures_of(
    examples: Examples, columns: Sequence[Column], source: str
) -> Sequence[pathlib.Path] | Rows:
    """Each row's file, or rows of bytes, for a model that reads nothing else."""
    if isinstance(examples, Table) and columns:
        files = paths_in(select(examples, columns), columns)
        if blank := [row for row, file in enumerate(files) if file is None]:
            raise InputError(f"{examples.source} names no picture in {examples.place(blank)}.")
        return [file for file in files if file]
    if isinstance(examples, Table) or not _are_pictures(examples):
        raise InputError(f"{source} does not suit this model, which reads pictures of bytes.")
    if isinstance(examples, Pictures) and not examples.files:
        raise InputError(f"{source} holds no images.")
    return examples.files if isinstance(examples, Pictures) else examples


def picture_files(examples: Examples, columns: Sequence[Column]) -> list[pathlib.Path | None]:
    """As `paths_in`, for a table whose headers may be spelt otherwise. It adds no notes."""
    assert isinstance(examples, Table)
    return paths_in(select(dataclasses.replace(examples, notes=[]), columns), columns)


def paths_in(table: Table, columns: Sequence[Column]) -> list[pathlib.Path | None]:
    """Each row's picture, or None for a blank cell. Empty if no column is of pictures."""
    names = [column.name for column in columns if column.type == "picture"]
    texts = [text.strip() for name in names for text in as_texts(table.columns[name]).tolist()]
    paths = [_locate(table, text) if text else None for text in texts]
    if absent := [row for row, path in enumerate(paths) if path and not path.is_file()]:
        raise InputError(f"{table.source}, {table.place(absent)}: there is no {paths[absent[0]]}.")
    return paths


def picture_column(table: Table, found: roles.Roles) -> str | None:
    """The first column of which most cells name pictures that exist."""
    for name, cells in table.columns.items():
        is_taken = name in found.text or (name in found.left_out and name not in found.ids)
        if cells.dtype.kind == "f" or is_taken:
            continue
        sample = [text.strip() for text in cells[:200] if text.strip()]
        if sample and all(map(IMAGE_NAME.fullmatch, sample)):
            if 2 * sum(_locate(table, text).is_file() for text in sample) > len(sample):
                return name
            table.notes.append(
                f"Column {name!r} names pictures, but {_locate(table, sample[0])} does not exist. "
                "To use them, give their paths from the table's folder."
            )
    return None


def _locate(table: Table, text: str) -> pathlib.Path:
    """A path is from the table's folder, or else from the working directory."""
    path = pathlib.Path(text.replace("\\", "/"))
    beside = pathlib.Path(table.source).parent / path
    return path if path.is_file() and not beside.is_file() else beside


def _are_pictures(examples: Pictures | Rows) -> bool:
    if isinstance(examples, Pictures):
        return True
    shape = examples.shape
    return len(shape) == 4 and shape[-1] in (1, 3, 4) and examples.dtype == np.uint8


def _text_columns(dataset: Dataset, names: list[str], pairs: bool) -> list[str]:
    """The only two columns of words, however short or repeated. Or else those of prose.

    Failing both, the only column of words, or the one that is called `text`.
    """
    table = dataclasses.replace(dataset.train.store_as(Table), notes=[])
    numerals = {name: table.numerals(name) for name in names}
    kinds = {name: column_kinds.decide(table, name, numerals[name], ".", False) for name in names}
    prose = [name for name, kind in kinds.items() if kind == LeftOut.TEXT]
    words = [
        name
        for name, kind in kinds.items()
        if kind != LeftOut.FILE_NAMES and not is_named_as_id(name)
        if np.mean(np.isnan(numerals[name].read(".")) & ~numerals[name].blank) > 0.5
    ]
    short = [name for name in words if _may_be_paired(dataset, name, kinds[name], bool(prose))]
    if pairs and len(pair := [name for name in names if name in prose or name in short]) == 2:
        return pair
    return prose or (words if len(words) == 1 else [n for n in words if n.lower() == "text"])


def _gives_labels(dataset: Dataset, name: str) -> bool:
    """Whether a column has few values, and rows of one value mostly share their label."""
    codes = roles.codes_of(dataset.train.store_as(Table).columns[name])[dataset.train.rows]
    is_few = len(np.unique(codes)) <= len(codes) / 5
    return is_few and leaks.agreement(codes, dataset.train.labels) > 0.5


def _may_be_paired(dataset: Dataset, name: str, kind: Column | str, beside_prose: bool) -> bool:
    """Whether a column of short cells is more than codes, dates, or the label over again."""
    table, train = dataset.train.store_as(Table), dataset.train
    if is_named_as_label(name):
        return False
    if not isinstance(kind, Column):
        return kind == LeftOut.IDS and not beside_prose
    if kind.type != "category" or name in table.categories or leaks.may_be_group(name):
        return False
    if {fold(value) for value in kind.values if value} <= set(map(fold, dataset.classes)):
        return False  # Another annotator's labels, or the true ones.
    codes, versions = roles.codes_of(table.columns[name])[train.rows], [train.labels]
    if dataset.noisy_labels is not None:
        versions.append(dataset.noisy_labels[train.rows])
    return not any(leaks.may_restate(codes, labels) for labels in versions)
