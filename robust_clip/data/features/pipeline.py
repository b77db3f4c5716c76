"""The one step from what a reader found to features. Its `encoding` is stored with a model."""

# Each kind's module is imported on demand: pandas would add a second to every start.
# ruff: noqa: PLC0415

import dataclasses
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Caution, Note
from robust_clip.data import records, sources
from robust_clip.data.dataset import Dataset, MixedRows, Rows, Split
from robust_clip.data.datasets import arrays
from robust_clip.data.hints import NO_HINTS, Hints
from robust_clip.data.pictures import damage
from robust_clip.data.pictures.crops import Crop, CroppedRows
from robust_clip.data.pictures.files import Listed, Pictures

Encoding = dict[str, Any]
Ids = tuple[str, Sequence[str]] | None
# Up to this many pixels a side, `fit` learns from the pixels unless it is given a model's name.
_THUMBNAIL = 40


def load(
    source: Any,
    data_dir: str | None = None,
    label: str | None = None,
    clean_label: str | None = None,
    hints: Hints = NO_HINTS,
) -> Dataset:
    """Reads a data set, and learns its encoding."""
    return encode(sources.read(source, data_dir, label, clean_label, hints), hints)


def load_features(
    source: Any,
    data_dir: str | None,
    encoding: Encoding,
    example_shape: tuple[int, ...],
    hints: Hints = NO_HINTS,
) -> tuple[Split, list[Note], Ids]:
    """New examples, encoded as a model's training data was; notes; and any file names."""
    notes: list[Note] = []
    examples = sources.read_examples(source, data_dir, encoding, notes, hints)
    x = apply(examples, encoding, example_shape, notes, source if isinstance(source, str) else "x")
    split, damaged = damage.readable(Split.whole(x, np.zeros(x.shape[0], np.int32)))
    ids = getattr(examples, "ids", None)
    if damaged and not (ids and isinstance(source, str)):
        # Nothing would show the caller which of its rows the predictions belong to.
        raise InputError(f"{damaged[0]} is not a readable image. Replace or remove it.")
    if damaged and ids:
        ids = ids[0], [ids[1][row] for row in split.rows]
    return split, notes + damage.warnings(damaged), ids


def encode(
    dataset: Dataset,
    hints: Hints = NO_HINTS,
    stored: dict[str, Any] | None = None,
    same_rows: bool = True,
    audit: bool = False,
) -> Dataset:
    """The data set as features.

    Args:
      dataset: From a reader.
      hints: What the user has said of it.
      stored: An earlier description of data. Its encoding is used, if it is of the same kind.
      same_rows: Whether that was of this data set, or of another.
      audit: Whether labels are to be judged, so that groups, and leaks in arrays, are looked for.
    """
    raw, notes = dataset, list[Note]()
    x, kind = dataset.train.store, dataset.encoding.get("kind")
    if not stored or stored["encoding"].get("kind") != kind:
        stored = None
    if kind != "table" and (
        named := [
            n for n in ("id", "group", "ignore", "categorical", "weight") if getattr(hints, n)
        ]
    ):
        raise InputError(f"--{named[0]} names columns, and this data is not a table.")
    if hints.pretrained:
        from robust_clip.data.features import model_inputs

        return model_inputs.encode(dataset, hints, stored and stored["encoding"])
    if kind == "table" and (same_rows or not stored):
        from robust_clip.data.features import tables

        dataset = tables.encode(dataset, hints, stored and stored["encoding"], audit)
        x, encoding = dataset.train.store, dataset.encoding
    elif stored and (
        kind == "table" or isinstance(x, Pictures) or "picture_encoder" in stored["encoding"]
    ):
        encoding = stored["encoding"] | {"text_labels": dataset.encoding.get("text_labels", False)}
        x = apply(x, encoding, tuple(stored["example_shape"]), notes, "The data")
    else:
        x, learnt = _learn_pictures(dataset, hints, notes)
        encoding = dataset.encoding | learnt
        if audit and isinstance(x, np.ndarray) and x.ndim == 2:
            dataset, leaking = _leaks(dataset, x, notes)
            encoding |= {"blanked": leaking} if leaking else {}
            x = _blanked(x, leaking)
    encoding = (
        encoding | {"dtype": x.dtype.name} | ({"sparse": True} if isinstance(x, MixedRows) else {})
    )
    if x.dtype.names:
        encoding["input_type"] = records.type_as_text(x.dtype)
    test = raw.test and dataclasses.replace(
        raw.test, store=apply(raw.test.store, encoding, x.shape[1:], notes, "The test split")
    )
    return dataclasses.replace(
        dataset,
        train=dataclasses.replace(dataset.train, store=x),
        test=test,
        notes=(*dataset.notes, *notes),
        encoding=encoding,
    )


def apply(
    examples: Any, encoding: Encoding, shape: tuple[int, ...], notes: list[Note], source: str
) -> Rows:
    """The features of a table, of pictures or of arrays, under an encoding already learnt."""
    if "pretrained" in encoding:
        from robust_clip.data.features import model_inputs

        return model_inputs.apply(examples, encoding, notes, source)
    is_table, trained_on_table = hasattr(examples, "columns"), encoding.get("kind") == "table"
    if (
        trained_on_table
        and isinstance(examples, Pictures)
        and encoding["columns"][-1]["type"] == "picture"
    ):
        examples, is_table = examples.as_table(encoding["columns"][-1]["name"]), True
    if is_table != trained_on_table:
        need = "a table with the same columns" if trained_on_table else "arrays or images"
        raise InputError(f"{source} does not suit this model, which needs {need}.")
    x, encoder = examples, encoding.get("picture_encoder")
    if isinstance(examples, Pictures) and not examples.files:
        raise InputError(f"{source} holds no images.")
    if is_table:
        from robust_clip.data.features import tables

        x = tables.apply(examples, encoding)
        notes += examples.notes
    elif encoder:
        from robust_clip.data.features import embedding

        x = embedding.of_pictures(_pictures(examples, source), encoder, encoding.get("range"))
    elif isinstance(examples, Pictures) and "crop" in encoding:
        x = _streamed(examples, encoding)
    elif isinstance(examples, Pictures):
        from robust_clip.data.pictures import pixels

        if len(shape) != 3 or shape[-1] not in (1, 3):
            raise InputError(f"{source} holds images, and the model was not trained on images.")
        if encoding.get("dtype", "uint8") != "uint8":
            raise InputError("This model was trained on arrays of floats; give it the same.")
        x = pixels.read_images(examples.files, shape, encoding.get("range"))
    if encoding.get("input_type") or x.dtype.names:
        trained = encoding.get("input_type") and records.type_from_text(encoding["input_type"])
        records.check_type(x.dtype, trained, source)
    if isinstance(x, np.ndarray) and encoding.get("input_type"):
        records.check_integers(x, source)
    arrays.check_shape(x, shape, source)
    return _blanked(x, encoding.get("blanked", []))


def named_pictures(examples: Any, encoding: Encoding) -> list[pathlib.Path]:
    """The files that a table or a list names. Of a list, which may be millions, an even sample."""
    if isinstance(examples, Listed):
        rows = range(0, len(examples.files), 1 + len(examples.files) // 4096)
        return [examples.files[row] for row in rows]
    if not any(column["type"] == "picture" for column in encoding.get("columns", ())):
        return []
    from robust_clip.data.features import columns, tables

    table = columns.find(dataclasses.replace(examples, notes=[]), encoding)
    return [file for file in tables.pictures_of(table, encoding) if file]


def _leaks(dataset: Dataset, x: np.ndarray, notes: list[Note]) -> tuple[Dataset, list[int]]:
    """Names the features that predict the labels alone, and gives those that must be left out."""
    from robust_clip.data.features import leaks

    found = leaks.in_array(x[dataset.train.rows], dataset.train.labels)
    leaking = [index for index, leak in found.items() if leak != leaks.PERFECT]
    leaking = leaking if len(leaking) < x.shape[1] else []
    notes += [
        Caution(f"Feature {index} is {found[index]}, so it is left out.") for index in leaking
    ]
    perfect = tuple(f"Feature {index}" for index in found if index not in leaking)
    return dataclasses.replace(dataset, perfect=perfect), leaking


def _blanked(x: Any, features: list[int]) -> Any:
    return (
        np.where(np.isin(range(x.shape[1]), features), 0, x[np.arange(x.shape[0])])
        if features
        else x
    )


def _learn_pictures(dataset: Dataset, hints: Hints, notes: list[Note]) -> tuple[Any, Encoding]:
    """Arrays stay as they are, unless they are pictures and a model is named to encode them."""
    x, asked = dataset.train.store, hints.encoder
    named = asked not in (None, "auto", "none")
    if not isinstance(x, Pictures) and not named:
        return x, {}
    from robust_clip.data.features import embedding
    from robust_clip.data.pictures import pixels

    if isinstance(x, Pictures) and not asked and (isinstance(x, Listed) or hints.image_size):
        crop = Crop.usual(hints.image_size, x.own_side if isinstance(x, Listed) else None)
        notes.append(f"Pictures are streamed at {crop.side}x{crop.side} pixels (--image_size).")
        streamed: Encoding = {"crop": crop.to_json(), "range": pixels.depth(x.files, notes)}
        return _streamed(x, streamed), streamed
    sizes, deep = pixels.survey(x.files, notes) if isinstance(x, Pictures) else (np.zeros(1), None)
    learnt: Encoding = {"range": deep} if deep else {}
    if asked and (named or np.median(sizes) > _THUMBNAIL):
        files, encoder = _pictures(x, "The data"), embedding.choose(asked, None, notes, hints)
        assert encoder
        return embedding.of_pictures(files, encoder, deep), learnt | {"picture_encoder": encoder}
    splits = [split.store_as(Pictures).files for split in (dataset.train, dataset.test) if split]
    size, count = pixels.common_size(sizes, notes), len(splits[0])
    x = pixels.read_images([file for files in splits for file in files], (*size, 3), deep)
    return np.ascontiguousarray(x[:count, ..., : 1 if (x == x[..., :1]).all() else 3]), learnt


def _streamed(examples: Pictures, encoding: Encoding) -> CroppedRows:
    crop = Crop.from_json(encoding["crop"])
    return CroppedRows(examples.files, crop, encoding.get("range"), drafts=True)


def _pictures(examples: Any, source: str) -> Any:
    if isinstance(examples, Pictures):
        return examples.files
    if len(examples.shape) != 4 or examples.shape[-1] not in (1, 3) or examples.dtype != np.uint8:
        raise InputError(f"{source} must be text, or pictures of bytes, to go through an encoder.")
    return examples if isinstance(examples, np.ndarray) else examples[np.arange(examples.shape[0])]
