"""Data sets from tensorflow-datasets. Reading them needs no TensorFlow; preparing most does."""

import contextlib
import dataclasses
import math
import os
import struct
from collections.abc import Iterable, Mapping
from typing import Protocol

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image
from tensorboardX.record_writer import RecordWriter
from tensorflow_datasets.core.writer import ExampleWriter

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Note
from robust_clip.data import labels as label_texts
from robust_clip.data.dataset import Dataset, Layout, Rows, Split
from robust_clip.data.datasets import Request, arrays
from robust_clip.data.pictures import pixels

# An example's features, by name.
_Example = Mapping[str, np.ndarray]


class _Records(Protocol):
    """A split, as TFDS's data sources offer it."""

    def __len__(self) -> int: ...

    def __getitems__(self, rows: list[int]) -> list[_Example]: ...


class DecodedRows:
    """One feature of a split, decoded when asked for."""

    def __init__(self, records: _Records, feature: str, resize_to: tuple[int, ...] | None) -> None:
        self._records, self._feature, self._resize_to = records, feature, resize_to
        first = self[np.arange(1)]
        self.shape, self.dtype = (len(records), *first.shape[1:]), first.dtype

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.convert(self._records.__getitems__(rows.tolist()))

    def convert(self, examples: list[_Example]) -> np.ndarray:
        values = [example[self._feature] for example in examples]
        if self._resize_to:
            pictures = (Image.fromarray(v[..., 0] if v.shape[-1] == 1 else v) for v in values)
            values = [pixels.to_pixels(picture, self._resize_to) for picture in pictures]
        return arrays.as_examples(np.stack(values), f"The feature {self._feature!r}", [])


class _TFRecords:
    """Random access to TFDS's default format, which TFDS itself reads only with TensorFlow."""

    def __init__(self, info: tfds.core.DatasetInfo, split: str) -> None:
        self._features = info.features
        self._paths = [tfds.core.Path(path) for path in info.splits[split].filepaths]
        places = []
        for shard, path in enumerate(self._paths):
            with path.open("rb") as file:
                # A record is its length, a checksum, its bytes and another checksum.
                while header := file.read(12):
                    (length,) = struct.unpack("<Q4x", header)
                    places.append((shard, file.tell(), length))
                    file.seek(length + 4, os.SEEK_CUR)
        self._places = np.array(places)
        if len(self) != info.splits[split].num_examples:
            raise ValueError(f"the {split} split is incomplete")

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, row: int) -> _Example:
        shard, offset, length = self._places[row]
        with self._paths[shard].open("rb") as file:
            file.seek(offset)
            return self._features.deserialize_example_np(file.read(length))

    def __getitems__(self, rows: list[int]) -> list[_Example]:
        return [self[row] for row in rows]


def load(request: Request, most_bytes: int = 2**28) -> Dataset:
    """Reads the train split, and the test split or else the validation one, if it has labels.

    Decoding is slow, so a split of up to `most_bytes` is decoded once. A larger one streams.
    """
    name, data_dir = request.source.removeprefix("tfds:"), request.data_dir
    label, clean_label = request.label, request.clean_label
    try:
        builder = _prepared_builder(name, data_dir)
        dataset = _read(builder, label, most_bytes)
        if clean_label:
            return _with_truth(dataset, _read(builder, clean_label, most_bytes))
        return dataset
    except InputError:
        raise
    except tfds.core.DatasetNotFoundError as error:
        where = data_dir or "its default folder"
        raise InputError(f"tensorflow-datasets has no {name!r}, built in or in {where}.") from error
    except Exception as error:  # TFDS re-raises whatever a builder or a download does.
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        if isinstance(error, ImportError) and "tensorflow" in str(error).lower():
            reason = "preparing it needs TensorFlow. Install this package's `tensorflow` extra."
        raise InputError(f"tfds:{name} cannot be loaded: {reason}") from error


def _with_truth(noisy: Dataset, clean: Dataset) -> Dataset:
    """As in cifar10_n, whose test split has only the clean labels."""
    # The noisy labels of such a set may be bare numbers where the clean ones have names.
    if noisy.classes not in (clean.classes, tuple(map(str, range(len(clean.classes))))):
        raise InputError("--label and --clean_label must have the same classes.")
    truth = np.full(clean.train.store.shape[0], label_texts.UNLABELLED)
    truth[clean.train.rows] = clean.train.labels
    train = Split(clean.train.store, noisy.train.rows, noisy.train.labels)
    return dataclasses.replace(clean, train=train).with_truth(truth, "--clean_label")


def _prepared_builder(name: str, data_dir: str | None) -> tfds.core.DatasetBuilder:
    builder = tfds.builder(name, data_dir=data_dir and os.path.expanduser(data_dir), try_gcs=False)
    if not builder.is_prepared():
        if builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
            # A builder takes its writer from this method, which TFDS documents for the purpose.
            builder._example_writer = lambda: _TFRecordWriter(tfds.core.FileFormat.TFRECORD)
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=config)
    return builder


class _TFRecordWriter(ExampleWriter):
    """Writes the only format that `tfds.load` reads, for which TFDS itself needs TensorFlow."""

    def write(self, path: os.PathLike[str], examples: Iterable[tuple[object, bytes]]) -> None:
        with contextlib.closing(RecordWriter(os.fspath(path))) as writer:
            for _, example in examples:
                writer.write(example)


def _read(builder: tfds.core.DatasetBuilder, label: str | None, most_bytes: int) -> Dataset:
    info, source = builder.info, f"tfds:{builder.name}"
    names = list(info.features.keys())
    keys = [k for k in info.supervised_keys or () if isinstance(k, str)]
    feature, usual = keys if len(keys) == 2 else (None, "label")
    label = label or usual
    if label not in names:
        raise InputError(
            f"{source} has no feature {label!r}; it has {listing(names)}. --label must name one: "
            "TFDS reorders examples, so labels from a separate file would not line up."
        )
    others = [name for name in names if name != label]
    feature = feature or ("image" if "image" in others else others[0] if len(others) == 1 else None)
    if (
        not isinstance(info.features[feature or label], tfds.features.Image | tfds.features.Tensor)
        or not feature
    ):
        raise InputError(
            f"{source} has no single image or tensor to learn from: {listing(others)}."
        )
    if "train" not in info.splits:
        raise InputError(f"{source} has no train split; it has {listing(info.splits)}.")

    notes, resize_to = list[Note](), None
    if (
        isinstance(info.features[feature], tfds.features.Image)
        and None in info.features[feature].shape
    ):
        resize_to = (pixels.LONGEST_SIDE, pixels.LONGEST_SIDE, 3)
        notes.append(f"The images vary in size, and are resized to {resize_to[0]} pixels a side.")
    x, y = _read_split(builder, "train", feature, label, resize_to, most_bytes)
    named = isinstance(info.features[label], tfds.features.ClassLabel)
    x_test, y_test = None, y[:0]
    for split in (name for name in ("test", "validation") if name in info.splits):
        features, given = _read_split(builder, split, feature, label, resize_to, most_bytes)
        if not named or given.max() >= 0:  # A competition's test labels are all -1.
            x_test, y_test = features, given
            notes += [f"The {split} split is used for testing."] if split != "test" else []
            break
    labels = np.concatenate([y, y_test])
    if named:
        classes = tuple(info.features[label].names)
    else:
        texts = arrays.as_label_texts(labels)
        labels, classes, more = label_texts.encode(texts, f"{label} of {source}", listing)
        notes += more
    test = None if x_test is None else Split.labelled(x_test, labels[len(y) :])
    layout = Layout("images" if resize_to else "array")
    return Dataset.of(x, labels[: len(y)], classes, notes, layout, test=test)


def _read_split(
    builder: tfds.core.DatasetBuilder,
    split: str,
    feature: str,
    label: str,
    resize_to: tuple[int, ...] | None,
    most_bytes: int,
) -> tuple[Rows, np.ndarray]:
    old_format = builder.info.file_format == tfds.core.FileFormat.TFRECORD
    records = _TFRecords(builder.info, split) if old_format else builder.as_data_source(split)
    rows = DecodedRows(records, feature, resize_to)
    small = math.prod(rows.shape) * rows.dtype.itemsize <= most_bytes
    features, labels = [], []
    for start in range(0, len(records), 256):
        examples = records.__getitems__(list(range(start, min(start + 256, len(records)))))
        labels.append(np.array([example[label] for example in examples]))
        if small:
            features.append(rows.convert(examples))
    return np.concatenate(features) if small else rows, np.concatenate(labels)
