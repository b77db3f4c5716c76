"""Arrays in an npz file, which is read whole, or in a folder of .npy files, which streams."""

import contextlib
import dataclasses
import math
import mmap
import pathlib
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import IO

import numpy as np

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Note
from robust_clip.data import labels as label_texts
from robust_clip.data import no_label, soft_labels
from robust_clip.data.dataset import Dataset, Examples, Layout, Split, check_decoded_size
from robust_clip.data.datasets import Request

MAX_VALUES_PER_EXAMPLE = 2**20
_DAMAGED = (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error, NotImplementedError)
_CHANNELS = (1, 3, 4)
# In a file that is given as one split, the arrays that may hold it. The first that exists does.
_OF_SPLIT = {"test": ("x_test", "x", "x_train"), "validation": ("x_val", "x", "x_train", "x_test")}


class MappedRows:
    """Rows of a memory-mapped .npy file. Pages are given back after each read."""

    raw = True

    def __init__(self, array: np.ndarray, mapping: mmap.mmap, source: str) -> None:
        self._array, self._mapping, self._source = array, mapping, source
        self.shape, self.dtype = array.shape, array.dtype

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        features = np.empty((len(rows), *self.shape[1:]), self.dtype)
        # In file order and a stretch at a time: touching one row can map megabytes around it.
        order = np.argsort(rows)
        stretch = rows[order] * self._array.strides[0] // 2**26
        for part in np.split(order, np.flatnonzero(np.diff(stretch)) + 1):
            features[part] = self._array[rows[part]]
            if hasattr(mmap, "MADV_DONTNEED"):
                self._mapping.madvise(mmap.MADV_DONTNEED)
        _refuse_infinity(features, rows, self._source)
        return features


class Arrays:
    """The named arrays of an npz file or a folder."""

    def __init__(self, path: pathlib.Path, as_given: bool = False) -> None:
        self.path, self.source = path, str(path)
        self.notes: list[Note] = []
        self.layout = Layout("array", as_given=as_given)
        try:
            files = [p.name for p in path.iterdir()] if path.is_dir() else self._members()
        except _DAMAGED as error:
            raise InputError(f"{path} is not a readable npz file: {error}.") from error
        self.names = sorted(name.removesuffix(".npy") for name in files if name.endswith(".npy"))

    def find(self, *wanted: str) -> str | None:
        """The first of these that exists, exactly or else in one other letter case."""
        for name in wanted:
            near = [found for found in self.names if found.lower() == name.lower()]
            if name in near or len(near) == 1:
                return name if name in near else near[0]
        return None

    def require(self, *wanted: str) -> str:
        if name := self.find(*wanted):
            return name
        found = listing(self.names) or "none"
        raise InputError(f"{self.source} has no array {' or '.join(wanted)}; it has {found}.")

    def features(self, name: str) -> Examples:
        source = f"{name} in {self.source}"
        array = self._read(name, mapped=True)
        as_given = self.layout.as_given or array.dtype.names
        if array.ndim == 3 and not as_given:
            self.layout = dataclasses.replace(self.layout, channel_added=True)
        x = _numbers(array, source) if as_given else as_examples(array, source, self.notes)
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return MappedRows(np.asarray(x), array.base, source)
        return np.ascontiguousarray(check_values(x, source, [] if as_given else self.notes))

    def labels(self, name: str, count: int) -> list[str]:
        """Each row's class as it is written. Of a soft label, the likeliest."""
        return self.labels_and_shares(name, count)[0]

    def labels_and_shares(self, name: str, count: int) -> tuple[list[str], np.ndarray | None]:
        """As `labels`, and the soft labels if that is what the array holds."""
        y, source = self._read(name, mapped=False), f"{name} in {self.source}"
        has_columns = y.ndim == 2 and y.shape[1] > 1 and y.dtype.kind in "biuf"
        if has_columns and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
            self.notes.append(f"{name} is one-hot, and is read as class numbers.")
            y, has_columns = y.argmax(1), False

        def place(rows: np.ndarray) -> str:
            return f"row {listing(rows)}"

        shares: np.ndarray | None
        if has_columns and len(y) == count:
            shares = soft_labels.checked(y, source, place)
        elif y.shape not in ((count,), (count, 1)):
            raise InputError(
                f"{source} has shape {y.shape}, but one label is needed for each of {count:,} "
                "examples."
            )
        elif (shares := soft_labels.parse(texts := as_label_texts(y), source, place)) is None:
            return texts, None
        self.notes.append(soft_labels.note(name))
        return soft_labels.likeliest(shares), shares

    def as_given(self, name: str) -> object:
        """An array of labels that are not one class each, before anything is made of it."""
        return self._read(name, mapped=False)

    @property
    def has_validation(self) -> bool:
        return bool(self.find("x_val") and self.find("y_val"))

    def note_unused(self, used: Collection[str | None]) -> list[str]:
        if self.has_validation:  # `split_files` reads these, or says that it does not.
            used = [*used, self.find("x_val"), self.find("y_val")]
        unused = [name for name in self.names if name not in used]
        return [f"These arrays are not used: {listing(unused)}."] if unused else []

    def _members(self) -> list[str]:
        with zipfile.ZipFile(self.path) as archive:
            return archive.namelist()

    def _read(self, name: str, mapped: bool) -> np.ndarray:
        source = f"{name} in {self.source}"
        if self.path.is_dir():
            return read_npy(self.path / f"{name}.npy", mapped, source)
        with _reading(source), zipfile.ZipFile(self.path) as zip_, zip_.open(f"{name}.npy") as file:
            _check_header(file, source, limited=True)
            file.seek(0)
            return np.lib.format.read_array(file)


def load(request: Request) -> Dataset:
    arrays = Arrays(request.path, request.layout.as_given)
    if request.split:
        return read_split(arrays, request)
    if request.labelled:
        return read_arrays(arrays, request.label, request.clean_label)
    name = arrays.require("x_test", "x", "x_train")
    x = arrays.features(name)
    return Dataset.without_labels(x, [*arrays.notes, f"Predicting for {name}."])


def names_of_split(arrays: Arrays, request: Request) -> tuple[str, str]:
    """Those of the features and of the labels, in a file that is given as one split."""
    assert request.split
    x_name = arrays.require(*_OF_SPLIT[request.split])
    # Beside training arrays, --label names one of those.
    is_alone = x_name == arrays.find("x_train", "x") or not arrays.find("x_train", "x")
    wanted = [*(request.label_names if is_alone else ()), f"y{x_name[1:].lower()}"]
    return x_name, arrays.find(*wanted) or " or ".join(dict.fromkeys(wanted))


def read_arrays(arrays: Arrays, label: str | None, clean_label: str | None = None) -> Dataset:
    """Reads x_train and y_train, with x_test and y_test if both are there; or x and y."""
    path = arrays.source
    x = arrays.features(x_name := arrays.require("x_train", "x"))
    label = arrays.require(label) if label else arrays.require("y_train", "y")
    count = x.shape[0]
    texts, shares = arrays.labels_and_shares(label, count)
    x_test, y_test, test = arrays.find("x_test"), arrays.find("y_test"), None
    if x_test and y_test:
        test = arrays.features(x_test)
        check_shape(test, x.shape[1:], f"{x_test} in {path}")
        tested = arrays.labels(y_test, test.shape[0])
        if set(tested) == {no_label.USUAL} and no_label.USUAL not in texts:
            arrays.notes.append(f"{y_test} is all -1, so it is taken as hidden and not tested on.")
            test, tested = None, []
        texts += tested
    elif x_test or y_test:
        arrays.notes.append(f"{x_test or y_test} is not used: testing needs x_test and y_test.")

    def place(rows: np.ndarray) -> str:
        return listing(f"{label}[{r}]" if r < count else f"{y_test}[{r - count}]" for r in rows)

    truths = arrays.labels(arrays.require(clean_label), count) if clean_label else []
    labels, truth, classes, notes = label_texts.encode_with_truth(
        texts, truths, f"{label} in {path}", place, soft_labels.names(shares)
    )
    test_split = None if test is None else Split.labelled(test, labels[count:])
    if test_split is not None and not np.isin(test_split.labels, labels[:count]).any():
        raise InputError(f"{label} and {y_test} in {path} have no class in common.")
    used = (x_name, label, x_test, y_test, clean_label and arrays.require(clean_label))
    notes = list(dict.fromkeys(arrays.notes + notes + arrays.note_unused(used)))
    dataset = Dataset.of(x, labels[:count], classes, notes, arrays.layout, test=test_split)
    dataset = dataset.with_shares(shares)
    return dataset.with_truth(truth, f"{clean_label} in {path}") if clean_label else dataset


def read_split(arrays: Arrays, request: Request) -> Dataset:
    """The test or validation split of other data, as the only one of a data set."""
    x_name, y_name = names_of_split(arrays, request)
    x, y_name = arrays.features(x_name), arrays.require(y_name)
    labels, classes = label_texts.as_written(arrays.labels(y_name, x.shape[0]))
    notes = [*arrays.notes, f"The {request.split} split is {x_name} and {y_name}."]
    return Dataset.of(x, labels, classes, notes, arrays.layout)


def read_npy(path: pathlib.Path, mapped: bool = False, source: str | None = None) -> np.ndarray:
    with _reading(source or str(path)), path.open("rb") as file:
        _check_header(file, source or str(path), limited=not mapped)
        return np.load(path, mmap_mode="r" if mapped else None)


@contextlib.contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _DAMAGED as error:
        raise InputError(f"{source} is damaged: {error}.") from error


def _numbers(array: np.ndarray, source: str) -> np.ndarray:
    """An array of any shape, or records of such arrays, for a user's model to take as it is."""
    for name in array.dtype.names or ():
        _numbers(array[name], f"{name} of {source}")
    if not (array.dtype.names or array.dtype.kind in "biuf") or not array.ndim or not array.size:
        raise InputError(f"{source} must be an array of numbers, with a row for each example.")
    return array


def as_examples(array: np.ndarray, source: str, notes: list[Note]) -> np.ndarray:
    """A view as vectors [N, D] or images [N, H, W, C]."""
    if array.dtype.kind not in "biuf":
        raise InputError(f"{source} holds {array.dtype} values; features must be real numbers.")
    if not 1 <= array.ndim <= 4 or not array.size:
        raise InputError(
            f"{source} has shape {array.shape}; it must be [N, features], [N, height, width] or "
            "[N, height, width, channels], and not empty."
        )
    if array[0].size > MAX_VALUES_PER_EXAMPLE:
        raise InputError(
            f"{source} has {array[0].size:,} values per example; the limit is "
            f"{MAX_VALUES_PER_EXAMPLE:,}."
        )
    if array.ndim == 4 and array.shape[1] in _CHANNELS and array.shape[3] not in _CHANNELS:
        notes.append("The images are read as channels first, [N, C, H, W].")
        return array.transpose(0, 2, 3, 1)
    return array[..., None] if array.ndim in (1, 3) else array


def check_values(x: np.ndarray, source: str, notes: list[Note]) -> np.ndarray:
    if x.dtype.kind == "f" and not np.isfinite(x).all():
        _refuse_infinity(x, np.arange(len(x)), source)
        notes.append(f"{np.isnan(x).sum():,} NaN values of {source} take their feature's mean.")
    return x


def check_shape(x: Examples, expected: Iterable[int], source: str) -> None:
    if x.shape[1:] != tuple(expected):
        raise InputError(
            f"Each example of {source} has shape {x.shape[1:]}, but those of the training data "
            f"have {tuple(expected)}."
        )


def as_label_texts(y: np.ndarray) -> list[str]:
    def text(value: object) -> str:
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return "" if value != value else str(value)

    values, places = np.unique(y.ravel(), return_inverse=True)
    return np.array([text(value) for value in values], object)[places].tolist()


def _refuse_infinity(x: np.ndarray, rows: np.ndarray, source: str) -> None:
    if x.dtype.kind == "f" and (bad := np.isinf(x).reshape(len(x), -1).any(1)).any():
        raise InputError(f"{source} has an infinite value in row {rows[bad][0]}.")


def _check_header(file: IO[bytes], source: str, limited: bool) -> None:
    """Refuses a pickle or a huge array before any of it is read."""
    formats = np.lib.format
    old = formats.read_magic(file) == (1, 0)
    shape, _, dtype = (formats.read_array_header_1_0 if old else formats.read_array_header_2_0)(
        file
    )
    if dtype.hasobject:
        raise InputError(
            f"{source} is a pickled array of Python objects, which is never loaded because it "
            "could run code. Save it with a plain type, such as astype(float) or astype(str)."
        )
    if limited:
        check_decoded_size(source, math.prod(shape) * dtype.itemsize)
