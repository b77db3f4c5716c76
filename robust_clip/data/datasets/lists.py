"""Large sets of photographs, given as lists of paths and labels. No picture is opened here."""

import dataclasses
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, overload

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Note
from robust_clip.data import labels as label_texts
from robust_clip.data.dataset import Dataset, Layout, Split
from robust_clip.data.datasets import Request
from robust_clip.data.pictures import damage
from robust_clip.data.pictures.files import EXTENSIONS, IMAGE_NAME, Listed
from robust_clip.data.reading import Reading
from robust_clip.data.tables import delimited, packed, table_files
from robust_clip.data.tables.table import as_texts

_TABLES = (".csv", ".tsv", ".parquet", ".xlsx", ".json", ".jsonl")
# A path may hold spaces, and so may a label: the path ends with a picture's extension.
_LINE = rf'(?i)^"?(?P<name>.*?\.(?:{EXTENSIONS}))"?(?:\s+(?P<label>.*))?$'
# Colons separate the lists, but for that of a Windows drive.
_LIST_NAME = re.compile(r"(?:[A-Za-z]:(?=[\\/]))?[^:]+")
_LOOKED_FOR = 64


class Names(Sequence[str]):
    """Texts in one Arrow array. As Python's strings, millions would take several times as much."""

    def __init__(self, array: pa.Array) -> None:
        self._array = array

    def __len__(self) -> int:
        return len(self._array)

    @overload
    def __getitem__(self, row: int) -> str: ...

    @overload
    def __getitem__(self, row: slice) -> list[str]: ...

    def __getitem__(self, row: int | slice) -> str | list[str]:
        return self._array[row].to_pylist() if isinstance(row, slice) else self._array[row].as_py()

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), 2**16):
            yield from self[start : start + 2**16]


class Entries(NamedTuple):
    """What one list says: the paths from `root`, and a label for each, which may be blank."""

    source: pathlib.Path
    root: pathlib.Path
    names: pa.Array
    labels: pa.Array

    def keep(self, which: pa.Array | np.ndarray) -> "Entries":
        return self._replace(names=self.names.filter(which), labels=self.labels.filter(which))

    def pictures(self) -> Listed:
        """A few files are looked for, so that a wrong folder is not taken for many bad pictures."""
        if not len(self.names):
            raise InputError(f"{self.source} names no pictures.")
        found = Listed.of(self.root, Names(self.names))
        rows = np.unique(np.linspace(0, len(self.names) - 1, _LOOKED_FOR).astype(int))
        missing = [found.files[row] for row in rows if not found.files[row].is_file()]
        if 2 * len(missing) > len(rows):
            raise InputError(
                f"Most pictures that {self.source} names are missing, such as {missing[0]}. Name "
                "the folder that its paths start from with --data_dir."
            )
        return found


def load(request: Request) -> Dataset:
    """Reads list:TRAIN or list:TRAIN:TEST. Paths start from --data_dir, or each list's folder."""
    request.refuse_clean_label()
    files, notes = paths(request.source.removeprefix("list:")), list[Note]()
    data_dir, reading = request.data_dir, request.reading
    if not request.labelled:
        pictures = _open(files[-1], data_dir, None, reading, notes).pictures()
        return Dataset.without_labels(pictures, notes)
    if request.split:
        is_table = files[-1].suffix.lower() in _TABLES
        label = request.label_names[0] if is_table else None
        entries = _open(files[-1], data_dir, label, reading, notes)
        labels, classes = label_texts.as_written(entries.labels.fill_null("").to_pylist())
        return for_encoder(assemble([entries], [labels], classes, notes), reading)
    splits = [_open(path, data_dir, request.label or "label", reading, notes) for path in files]
    count = len(splits[0].names)

    def place(rows: np.ndarray) -> str:
        return listing(pa.concat_arrays([split.names for split in splits]).take(rows).to_pylist())

    distinct = pa.concat_arrays([split.labels for split in splits]).dictionary_encode()
    texts = np.array(distinct.dictionary.to_pylist(), object)[distinct.indices.to_numpy()].tolist()
    labels, classes, more = label_texts.encode(texts, str(splits[0].source), place)
    if len(splits) > 1 and not np.isin(labels[count:], labels[:count]).any():
        raise InputError(f"{splits[0].source} and {splits[1].source} have no class in common.")
    return for_encoder(assemble(splits, np.split(labels, [count]), classes, notes + more), reading)


def for_encoder(dataset: Dataset, reading: Reading) -> Dataset:
    """An encoder reads every picture at once, and has no way to pass over a damaged one."""
    return damage.without_damaged(dataset) if reading.encoder else dataset


def assemble(
    splits: Sequence[Entries],
    labels: Sequence[np.ndarray],
    classes: Sequence[str],
    notes: Sequence[Note] = (),
    own_side: int | None = None,
) -> Dataset:
    """A data set of a training list and perhaps a test list, with the class of each entry."""
    train, *rest = (dataclasses.replace(split.pictures(), own_side=own_side) for split in splits)
    test = Split.labelled(rest[0], labels[1]) if rest else None
    return Dataset.of(train, labels[0], tuple(classes), notes, Layout("images"), train.ids, test)


def read_lines(path: pathlib.Path, encoding: str | None, notes: list[Note]) -> pa.Array:
    """Each line of a text file, without the spaces around it."""
    text = delimited.decode(str(path), packed.read(path), encoding)
    notes += text.notes
    lines = pc.split_pattern_regex(pa.array([text.content], pa.large_string()), "\r\n|\r|\n")
    return pc.utf8_trim_whitespace(lines.flatten())


def open_text(
    path: pathlib.Path, root: pathlib.Path, notes: list[Note], encoding: str | None = None
) -> Entries:
    """Lines such as `images/0/cat.jpg 7`."""
    lines = read_lines(path, encoding, notes)
    parts = pc.extract_regex(lines, _LINE)
    names, labels = (pc.struct_field(parts, name) for name in ("name", "label"))
    # A tab, or several numbers, would be further columns and not the name of a class.
    is_bad = pc.match_substring_regex(labels, r"\t|^[-\d.]+\s+[-\d.\s]+$").fill_null(True)
    is_filled = pc.not_equal(lines, "")
    if (line := pc.index(pc.and_(is_bad, is_filled), True).as_py()) >= 0:
        raise InputError(
            f"{path}, line {line + 1:,}: {lines[line].as_py()[:80]!r} is not the path of a "
            "picture, a space and a label. A list with a header, commas or more columns must be "
            "named .csv."
        )
    return Entries(path, root, names, pc.utf8_trim(labels, '"')).keep(is_filled)


def paths(lists: str) -> list[pathlib.Path]:
    """The one or two lists that TRAIN:TEST names."""
    is_one = pathlib.Path(lists).expanduser().is_file()
    names = [lists] if is_one else _LIST_NAME.findall(lists)
    found = [pathlib.Path(name).expanduser() for name in names or [lists]]
    if len(found) > 2:
        raise InputError(
            f"--dataset=list:{lists} has over two lists, one to train and one to test."
        )
    if missing := [path for path in found if not path.is_file()]:
        raise InputError(
            f"--dataset=list:{lists}: {missing[0]} is not a file. Name a list of paths and labels, "
            "and perhaps another to test on, as in list:train.txt:test.txt."
        )
    return found


def _open(
    path: pathlib.Path, data_dir: str | None, label: str | None, reading: Reading, notes: list[Note]
) -> Entries:
    root = pathlib.Path(data_dir).expanduser() if data_dir else path.parent
    if path.suffix.lower() in _TABLES:
        entries = _open_table(path, root, label, reading, notes)
    elif label in (None, "label"):
        entries = open_text(path, root, notes, reading.encoding)
    else:
        raise InputError(f"--label={label}: {path} has no columns, only a label after each path.")
    return entries._replace(names=pc.replace_substring(entries.names, "\\", "/"))


def _open_table(
    path: pathlib.Path, root: pathlib.Path, label: str | None, reading: Reading, notes: list[Note]
) -> Entries:
    table = table_files.open_table(path, [label or "label"], reading)

    def texts(cells: pd.Series) -> pa.Array:
        array = pa.chunked_array([pa.array(as_texts(cells))]).combine_chunks()
        return pc.utf8_trim_whitespace(array.cast(pa.large_string()))

    starts = {name: Names(texts(cells))[:100] for name, cells in table.columns.items()}
    found = [name for name, cells in starts.items() if any(map(IMAGE_NAME.fullmatch, cells))]
    if len(found) != 1:
        raise InputError(
            f"{path} must have one column of pictures' paths, and has {listing(found) or 'none'}."
        )
    heading = table.find(table.usual_label if label == "label" else label) if label else found[0]
    if heading is None:
        raise table.lacks(str(label), "Name the label column with --label.")
    labels = texts(table.label_cells(heading))
    notes += table.notes
    return Entries(path, root, texts(table.columns[found[0]]), labels)
