"""Inputs that are long, huge or slightly wrong are read whole, or named."""

import functools
import json
import struct
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps

from robust_clip._src.errors import InputError
from robust_clip.data import sources
from robust_clip.data.features import ngrams, pipeline, tokenizer_files, tokens
from robust_clip.data.pictures.pixels import upright
from robust_clip.data.reading import Reading
from tests import tiny_models

X = np.arange(48.0).reshape(24, 2)


def notes(*arguments):
    return " ".join(map(str, sources.read(*arguments).notes))


def test_a_word_counts_wherever_it_stands_in_a_text():
    texts = ["the " * 12_000 + word for word in ("goal", "bank") * 2]
    learnt = ngrams.learn(texts, 1000)
    column = learnt["words"]["terms"].split("\n").index("goal")
    assert (ngrams.apply(texts, learnt)[:, column].toarray().ravel() > 0).tolist() == [1, 0, 1, 0]


def test_one_long_cell_takes_memory_in_step_with_its_length(tmp_path):
    texts = ["goal " * 100_000, *(f"a short text, number {row}" for row in range(199))]
    pd.DataFrame({"text": texts, "label": [0, 1] * 100}).to_csv(tmp_path / "t.csv", index=False)
    read = functools.partial(sources.read, str(tmp_path / "t.csv"))
    read()  # Imports take memory too.
    tracemalloc.start()
    read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * len(texts[0])  # Padding every cell to its length takes 800 bytes each.


def test_a_tokeniser_gives_the_same_ids_from_the_start_of_a_long_text():
    snapshot = tiny_models.checkpoint("bert").snapshot
    text, said = "the" + " " * 5000 + " ".join(tiny_models.TEXTS * 500), []
    whole = tokenizer_files.load(snapshot).backend
    whole.enable_truncation(12)
    found = tokens.Tokenizer(snapshot, 12, "")([text], said)
    assert found.filled_to(12)[np.arange(1)].tolist() == [whole.encode(text).ids]
    assert (
        "1 of 1 texts are cut" in said[0].text and len(tokens.enough_of(text, 12)) < len(text) / 10
    )


@pytest.fixture
def photographs(tmp_path):
    for number in range(4):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.new("RGB", (16, 16), 60 * number).save(tmp_path / "ab"[number % 2] / f"{number}.png")
    return tmp_path


@pytest.mark.parametrize("reading", [Reading(), Reading(image_size=16)], ids=["whole", "streamed"])
def test_a_photograph_with_a_mistyped_tag_is_used_and_turned(photographs, reading):
    # The orientation is 3, upside down, and the resolution is text where a fraction belongs.
    tags = struct.pack("<HHIHH", 0x112, 3, 1, 3, 0) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    pixels = np.repeat(np.uint8([0, 255]), 128).reshape(16, 16)
    Image.fromarray(pixels).save(photographs / "a/00.jpg", exif=exif)
    x = pipeline.load(str(photographs), reading=reading).train.features(np.array([1]))[0]
    assert x[:4].min() > 200 and x[-4:].max() < 50


@pytest.mark.parametrize("kind", ["jpg", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(tmp_path, kind, orientation):
    exif, path = Image.Exif(), tmp_path / f"a.{kind}"
    exif[0x112] = orientation
    Image.fromarray(np.uint8(5 * X)).save(path, exif=exif)
    with Image.open(path) as ours, Image.open(path) as theirs:
        np.testing.assert_array_equal(upright(ours, None, None), ImageOps.exif_transpose(theirs))


def test_a_picture_past_the_limit_is_refused_by_name(photographs):
    Image.new("1", (9000, 9000)).save(photographs / "a/big.png")
    with pytest.raises(InputError, match=r"big\.png .*81 megapixels, and the limit is 64"):
        pipeline.load(str(photographs))


@pytest.mark.parametrize("slip", ["money.", "mony", "mo-ney"])
def test_a_rare_label_that_is_nearly_a_common_one_is_named(slip):
    assert f"{slip!r} (1) beside 'money'" in notes((X, [slip, *["money"] * 11, *["sport"] * 12]))


def test_rare_classes_that_are_meant_are_not_called_misspelt():
    assert "misspelt" not in notes((X, ["class 10", "cow", *["class 1"] * 11, *["cat"] * 11]))


@pytest.mark.parametrize("first", ["a", ["a"], ["a", "b"], '["a", "b"]'])
def test_labels_that_are_lists_are_named(tmp_path, first):
    labels = [first, *["a", "b"] * 6, first if "[" in first else ["a", "b"]]
    lines = (json.dumps({"x": row / 3, "label": label}) for row, label in enumerate(labels))
    (tmp_path / "t.jsonl").write_text("\n".join(lines))
    assert "join several classes" in notes(str(tmp_path / "t.jsonl"))


def test_arrays_that_are_not_used_are_named(tmp_path):
    y = np.arange(24) % 2
    np.savez(tmp_path / "t.npz", x_train=X, y_train=y, x_extra=X, y_extra=y)
    assert "not used: x_extra, y_extra" in notes(str(tmp_path / "t.npz"))


def test_a_feature_that_holds_lists_is_not_taken_for_a_label_in_new_rows(tmp_path):
    lines = (json.dumps({"tags": ["a", "bc"[row % 2]], "label": row % 2}) for row in range(12))
    (tmp_path / "t.jsonl").write_text("\n".join(lines))
    dataset = pipeline.load(str(tmp_path / "t.jsonl"))
    _, said, _ = pipeline.read_features(str(tmp_path / "t.jsonl"), None, dataset.featuriser)
    assert "holds lists" in " ".join(said) and "several classes" not in " ".join(said)
