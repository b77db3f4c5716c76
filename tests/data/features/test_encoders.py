import dataclasses
import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from robust_clip._src.errors import InputError
from robust_clip.data.features import embedding, encoders, tokens
from robust_clip.data.reading import Reading
from tests import tiny_models as tiny


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def embed(folder, texts=tiny.TEXTS, **reading):
    notes = []
    encoder = embedding.choose(str(folder), texts, notes, Reading(**reading))
    return embedding.of_texts(texts, encoder, notes), " ".join(map(str, notes))


def test_text_is_pooled_as_sentence_transformers_does_and_cuts_are_counted():
    vectors, notes = embed(tiny.FOLDER / "roberta")
    assert_allclose(vectors, tiny.EXPECTED["roberta"]["vectors"], atol=1e-4)
    assert "1 of 4 texts are cut to 20 tokens" in notes


def test_pictures_give_the_class_token_at_any_size():
    encoder = encoders.identify(str(tiny.FOLDER / "dinov2"), True)
    vectors = embedding.of_pictures(tiny.PICTURES, encoder)
    assert_allclose(vectors, tiny.EXPECTED["dinov2"]["vectors"], atol=1e-4)
    smaller = embedding.of_pictures(tiny.PICTURES, dataclasses.replace(encoder, image_size=8))
    assert smaller.shape == vectors.shape and not np.allclose(smaller, vectors, atol=0.01)
    with pytest.raises(InputError, match="such as 8 or 12"):
        embedding.of_pictures(tiny.PICTURES, dataclasses.replace(encoder, image_size=10))


def test_the_models_own_pooling_is_followed_or_left_to_pytorch(tmp_path, monkeypatch):
    folder = tiny.copy("roberta", tmp_path)
    kinds = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [{"type": f"sentence_transformers.models.{k}", "path": p} for k, p in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    expected = np.array(tiny.EXPECTED["roberta"]["vectors"])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    assert_allclose(embed(folder)[0], expected, atol=1e-4)
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "max"}')
    monkeypatch.setattr(encoders, "has_torch", lambda: False)
    with pytest.raises(InputError, match=r"pools by more.*robust_clip\[encoders\]"):
        embed(folder, ["new"])


def test_e5_gets_its_prefix_unless_another_is_given(tmp_path):
    folder = tiny.copy("roberta", tmp_path).rename(tmp_path / "e5-small-v2")
    vectors, notes = embed(folder, ["bank"])
    assert "'query: ' before each text" in notes
    assert_allclose(vectors, embed(folder, ["query: bank"], prefix="")[0], atol=1e-6)
    assert not np.allclose(vectors, embed(folder, ["bank"], prefix="")[0], atol=0.01)


def test_the_wrong_kind_of_model_or_length_is_named():
    with pytest.raises(InputError, match="a model of pictures, so it cannot read text"):
        embed(tiny.FOLDER / "vit")
    with pytest.raises(InputError, match="at most 22 tokens"):
        embed(tiny.FOLDER / "roberta", max_length=23)
    with pytest.raises(InputError, match="no room"):
        embed(tiny.FOLDER / "roberta", max_length=2)


@pytest.mark.parametrize("module", ["", "2_Dense"])
def test_pickled_weights_are_never_loaded_even_by_pytorch(tmp_path, monkeypatch, module):
    monkeypatch.setattr(encoders, "has_torch", lambda: True)
    folder = tiny.copy("bert", tmp_path, model_type="electra")
    (folder / module).mkdir(exist_ok=True)
    (folder / module / "model.safetensors").unlink(missing_ok=True)
    (folder / module / "pytorch_model.bin").write_bytes(pickle.dumps({}))
    with pytest.raises(InputError, match=r"Pickled weights.* are not loaded"):
        embed(folder)
    with pytest.raises(InputError, match=r"Pickled weights.* are not loaded"):
        embedding.of_pictures(tiny.PICTURES, encoders.identify(str(folder), pictures=True))


def test_a_bare_vocabulary_is_a_tokeniser(tmp_path):
    folder = tiny.copy("bert", tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\ngoal\n##s\n")
    ids = tokens.Tokenizer(tiny.checkpoint(folder).snapshot, 6, "")(["Góals x", "\ud800"])
    assert ids[np.arange(2)].tolist() == [[2, 4, 5, 1, 3, -1], [2, 1, 3, -1, -1, -1]]


@pytest.mark.parametrize(
    "text, english",
    [
        ("I am still waiting for my card, and the app shows nothing.", True),
        ("Oil prices rise again after storm shuts Gulf rigs", True),
        ("Het is niet duidelijk of de kaart is verstuurd, want er was geen bericht.", False),
        ("To nie jest moja karta i my nie wiemy, czy to on ją zgubił.", False),
        ("Jeg vil gerne have et nyt kort, da det gamle er blevet væk i går.", False),
        ("我的卡还没有到", False),
    ],
)
def test_only_english_goes_to_the_english_model(text, english):
    assert (encoders.for_text([text]) == encoders.ENGLISH) == english


@pytest.mark.slow
@pytest.mark.parametrize("name", [encoders.ENGLISH, "intfloat/e5-small-v2", encoders.PICTURES])
def test_jax_gives_the_vectors_that_pytorch_gave(name):
    pictures = name == encoders.PICTURES
    encoder = encoders.identify(name, pictures)
    if pictures:
        batch = list(map(Image.open, tiny.PICTURES))
        ours, theirs = (
            encoders.of_pictures(encoder),
            encoders.pictures_in_torch(encoder.model.snapshot),
        )
    else:
        texts, batch = ["Où est ma carte ?", " Where is my card? ", "tax " * 300], range(3)
        ours, theirs = (
            encoders.of_text(encoder, texts, None),
            encoders.text_in_torch(encoder, texts),
        )
    assert_allclose(ours(batch), theirs(batch), atol=1e-4)


@pytest.mark.slow
def test_other_architectures_go_through_pytorch(tmp_path):
    import transformers

    folder = tiny.copy("bert", tmp_path)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 19}
    transformers.ElectraModel(transformers.ElectraConfig(**sizes)).save_pretrained(folder)
    vectors, notes = embed(folder)
    assert vectors.shape == (4, 16) and "1 of 4 texts are cut" in notes
    with pytest.raises(InputError, match="pip install timm"):
        encoders.of_pictures(encoders.identify("timm/resnet18.a1_in1k", True))
