"""What a pretrained model reads when it is fine-tuned: token ids, or pictures at its size."""

import dataclasses
from typing import Any

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Note
from robust_clip.data.dataset import Dataset, Rows
from robust_clip.data.features import media, tokens
from robust_clip.data.features.columns import Encoding
from robust_clip.data.hints import Hints
from robust_clip.data.pictures import pixels
from robust_clip.data.pictures.crops import Crop, CroppedRows
from robust_clip.models.pretrained import hub, resnet
from robust_clip.models.pretrained.checkpoint import Checkpoint


def encode(dataset: Dataset, hints: Hints, stored: Encoding | None) -> Dataset:
    """Both splits as the model's inputs, under a new encoding or the one that a run began with."""
    notes: list[Note] = []
    encoding = stored or dataset.encoding | _learn(dataset, hints, notes)
    origin = encoding["pretrained"]
    notes.append(f"The model is {origin['name']}, revision {origin['revision'][:12]}.")
    if origin.get("prefix"):
        notes.append(f"It gets {origin['prefix']!r} before each text (--prefix).")
    train, test = (
        split and dataclasses.replace(split, store=apply(split.store, encoding, notes, source))
        for split, source in ((dataset.train, "The data"), (dataset.test, "The test split"))
    )
    assert train
    return dataclasses.replace(
        dataset,
        train=train,
        test=test,
        notes=tuple(dict.fromkeys((*dataset.notes, *notes))),
        encoding=encoding,
        ids=dataset.ids or media.ids_of(dataset.train.store, encoding),
    )


def apply(examples: Any, encoding: Encoding, notes: list[Note], source: str) -> Rows:
    """The inputs for a table, for pictures, or for an array of bytes."""
    origin = encoding["pretrained"]
    if "crop" in origin:
        found = media.pictures_of(examples, encoding, source)
        return CroppedRows(found, Crop.from_json(origin["crop"]), encoding.get("range"))
    snapshot = hub.find_again(origin["name"], origin["revision"])
    tokenizer = tokens.Tokenizer(snapshot, origin["max_length"], origin["prefix"])
    return tokenizer(media.texts_of(examples, encoding, notes, source), notes)


def _learn(dataset: Dataset, hints: Hints, notes: list[Note]) -> Encoding:
    assert hints.pretrained
    snapshot, examples = hub.find(hints.pretrained), dataset.train.store
    is_resnet = resnet.describes(snapshot)
    model = resnet.PretrainedResNet.of(snapshot, 2) if is_resnet else Checkpoint(snapshot)
    reads_text = isinstance(model, Checkpoint) and model.network(2).reads_text
    origin: dict[str, Any] = {"name": snapshot.name, "revision": snapshot.revision}
    encoding = media.find(dataset, hints, "text" if reads_text else "picture", notes)
    if encoding is None:
        needed = "a column of text" if reads_text else "pictures: files, or arrays of bytes"
        raise InputError(f"{snapshot.name} reads {needed}. {media.describe(examples)}")
    if reads_text:
        origin["max_length"] = tokens.max_length(snapshot, hints.max_length)
        origin["prefix"] = tokens.usual_prefix(snapshot) if hints.prefix is None else hints.prefix
        encoding["input_type"] = repr(np.dtype(np.int32).str)
    else:
        if isinstance(model, Checkpoint):
            crop = Crop.of(model, hints.image_size)
        else:
            crop = Crop.of_processor(snapshot, "ConvNext", hints.image_size)
        origin["crop"] = crop.to_json()
        notes.append(f"Pictures are read at {crop.side}x{crop.side} pixels (--image_size).")
        encoding["range"] = pixels.depth(media.pictures_of(examples, encoding, "The data"), notes)
    model.check()
    return encoding | {"pretrained": origin}
