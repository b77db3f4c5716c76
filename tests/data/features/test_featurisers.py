"""Each featuriser treats new examples as it did the training ones, also after it was stored."""

import collections
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import robust_clip as rc
from robust_clip._src.errors import InputError
from robust_clip.data import sources
from robust_clip.data.features import pipeline, tokens
from robust_clip.data.reading import Reading
from robust_clip.models.pretrained import hub
from tests import tiny_models as tiny

RANDOM = np.random.default_rng(0)
LABELS = np.arange(40) % 2
PIXELS = RANDOM.integers(256, size=(40, 12, 12, 3), dtype=np.uint8)
TEXTS = [" ".join(RANDOM.choice(["bank", "tax", "goal", "team"], 8)) for _ in LABELS]
FRAME = pd.DataFrame({"size": RANDOM.random(40), "text": TEXTS, "label": LABELS})
BERT, VIT = str(tiny.FOLDER / "bert"), str(tiny.FOLDER / "vit")


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def files(tmp_path):
    FRAME.to_csv(tmp_path / "table", index=False)
    np.savez(tmp_path / "arrays.npz", x=np.c_[RANDOM.random((40, 2)), LABELS], y=LABELS)
    for row, pixels in enumerate(PIXELS):
        (tmp_path / f"pictures/{LABELS[row]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / f"pictures/{LABELS[row]}/{row}.png")
    return tmp_path


@pytest.mark.parametrize(
    ("source", "flags", "pretrained", "kind"),
    [
        ("table", {"encoder": "none"}, None, "TableFeaturiser"),
        ("table", {"encoder": BERT, "max_length": 9}, None, "TableFeaturiser"),
        ("table", {"prefix": "tax "}, BERT, "TokenFeaturiser"),
        ("arrays.npz", {}, None, "ArrayFeaturiser"),
        ("pictures", {}, None, "PixelFeaturiser"),
        ("pictures", {"image_size": 8}, None, "PixelFeaturiser"),
        ("pictures", {"encoder": VIT}, None, "EmbeddingFeaturiser"),
        ("pictures", {}, VIT, "CropFeaturiser"),
    ],
)
def test_a_stored_featuriser_gives_the_training_features(files, source, flags, pretrained, kind):
    path, reading = str(files / source), Reading(**flags)
    dataset = pipeline.featurise(sources.read(path), reading, pretrained=pretrained, audit=True)
    stored = json.loads(json.dumps(dataset.describe()))
    restored = pipeline.restore(stored["encoding"], stored["example_shape"])
    assert type(restored).__name__ == kind and restored.to_json() == stored["encoding"]
    new = pipeline.read_features(path, None, restored)[0]
    assert_array_equal(new.features(slice(None)), dataset.train.features(slice(None)))


def test_a_released_table_is_stored_again_as_it_was(root):
    stored = json.loads((root / "tests/fixtures/v3/run_auto/config.json").read_text())["data"]
    featuriser = pipeline.restore(stored["encoding"], stored["example_shape"])
    assert featuriser.names("number") == ["height", "price"] and featuriser.id_column == "id"
    assert featuriser.to_json() == stored["encoding"]


@pytest.fixture
def counts(monkeypatch):
    """How often a model's folder is hashed, and how many texts are tokenised."""
    found, checksum, tokenise = collections.Counter(), hub._checksum, tokens.Tokenizer.__call__

    def counted_checksum(folder):
        found["hashes"] += 1
        return checksum(folder)

    def counted_tokenise(self, texts, *rest):
        found["texts"] += len(texts)
        return tokenise(self, texts, *rest)

    monkeypatch.setattr(hub, "_checksum", counted_checksum)
    monkeypatch.setattr(tokens.Tokenizer, "__call__", counted_tokenise)
    return found


@pytest.mark.parametrize(
    ("flags", "texts"),
    [
        ({"model": f"hf:{BERT}"}, 40),
        ({"model": "linear", "encoder": BERT}, 40),
        ({"model": "linear", "judge": BERT}, 32),  # It sees only the training rows.
    ],
    ids=["fine-tuned", "encoder", "judge"],
)
def test_train_hashes_a_model_once_and_tokenises_each_text_once(counts, flags, texts):
    rc.train(dataset=FRAME, epochs=1, quiet=True, **flags)
    assert counts == {"hashes": 1, "texts": texts}


def test_a_folder_that_changes_between_two_predictions_is_noticed(tmp_path):
    folder = tiny.copy("bert", tmp_path)
    run = rc.train(dataset=FRAME, model="linear", encoder=str(folder), epochs=1, quiet=True)
    run.predict(FRAME.assign(text="bank"))
    (folder / "added_tokens.json").write_text('{"changed": 19}')
    with pytest.raises(InputError, match="gone or changed"):
        run.predict(FRAME.assign(text="goal"))
