"""A model's files give the tokens that they give in transformers, for texts and for pairs."""

import json
import shutil

import numpy as np
import pytest
import tokenizers

from robust_clip._src.errors import InputError
from robust_clip.data.dataset import Layout
from robust_clip.data.features import tokenizer_files, tokens
from robust_clip.data.features.model_inputs import TokenFeaturiser
from robust_clip.experiment import export_inputs
from robust_clip.models.pretrained import hub
from robust_clip.models.pretrained.embeddings import SECOND_SEGMENT
from tests import tiny_models as tiny

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "Good", "##ish", "a"]
TEXTS = ["Good good", " góod  goodish badly ", "", "a [SEP] <s> <mask> 好 ﬁne", "bad " + "a " * 40]
PAIRS = [(a, b) for a in TEXTS for b in [*TEXTS, "good " + "a " * 50] if b]
ADDED = {"10": {"content": "badly", "normalized": True, "special": False}}
# By name: the options of tokenizer_config.json, whether tokenizer.json lowers, and further files.
VARIANTS = {
    "plain": ({}, True, {}),
    "cased": ({"do_lower_case": False}, True, {}),
    "uncased": ({}, False, {}),
    "accents": ({"strip_accents": False, "tokenize_chinese_chars": False}, True, {}),
    "left": ({"truncation_side": "left"}, True, {}),
    "split": ({"split_special_tokens": True}, True, {}),
    "added": ({}, None, {"added_tokens.json": {"goodish": 10}}),
    "numbered": ({"added_tokens_decoder": ADDED}, None, {"added_tokens.json": {"goodish": 10}}),
    "mapped": ({}, None, {"special_tokens_map.json": {"additional_special_tokens": ["badly"]}}),
    "generic": ({"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]"}, False, {}),
    "distilbert": ({"tokenizer_class": "DistilBertTokenizerFast"}, False, {}),
}


def bert(folder, options, lowers, files):
    """With `lowers` None, it has no tokenizer.json."""
    folder.mkdir(exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n")
    if lowers is not None:
        pieces = tokenizers.BertWordPieceTokenizer(str(folder / "vocab.txt"), lowercase=lowers)
        pieces.save(str(folder / "tokenizer.json"))
    usual = {"config.json": {"model_type": "bert"}, "tokenizer_config.json": options}
    for name, content in (usual | files).items():
        (folder / name).write_text(json.dumps(content))
    return hub.find(str(folder))


def encode(snapshot, texts, length=9):
    """The ids of each text, and their segments."""
    found = tokens.Tokenizer(snapshot, length, "")(texts)
    rows = np.split(found.values, found.starts[1:])
    segments = [(row // SECOND_SEGMENT).tolist() for row in rows]
    return [(row % SECOND_SEGMENT).tolist() for row in rows], segments


def exported(snapshot, folder):
    folder.mkdir()
    shutil.copy(snapshot.folder / "config.json", folder)
    model = hub.Pinned.of(snapshot)
    inputs = TokenFeaturiser(layout=Layout(), model=model, max_length=9, prefix="")
    export_inputs.write(folder, snapshot, inputs)
    return hub.find(str(folder))


@pytest.mark.parametrize(
    "variant, text, ids",
    [
        ("cased", "Good", [7]),
        ("uncased", "Good", [5]),
        ("generic", "Good", [7]),
        ("accents", "góod", [1]),
        ("left", "bad " * 500 + "a " * 6 + "good", [9] * 6 + [5]),
        ("added", "Goodish", [10]),
        ("numbered", "goodish badly", [5, 8, 10]),
        ("mapped", "badly", [10]),
        ("split", "[SEP]", [1, 1, 1]),
    ],
    ids=lambda value: str(value)[:9],
)
def test_the_options_overrule_tokenizer_json_and_reach_an_export(tmp_path, variant, text, ids):
    snapshot = bert(tmp_path / "model", *VARIANTS[variant])
    for model in (snapshot, exported(snapshot, tmp_path / "export")):
        assert encode(model, [text])[0] == [[2, *ids, 3]]


def test_a_pair_has_a_separator_and_segments_and_its_longer_text_is_cut(tmp_path):
    snapshot = bert(tmp_path, *VARIANTS["plain"])
    ids, segments = encode(snapshot, [("a " * 40, "good bad"), ("", "good"), ("good", "")])
    assert ids == [[2, 9, 9, 9, 9, 3, 5, 6, 3], [2, 3, 5, 3], [2, 5, 3, 3]]
    assert segments == [[0] * 6 + [1] * 3, [0, 0, 1, 1], [0, 0, 0, 1]]
    with pytest.raises(InputError, match="no room beside the model's 3 markers"):
        encode(snapshot, [("a", "a")], length=4)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [8, 9])
def test_pairs_are_cut_as_the_library_cuts_them(tmp_path, side, length):
    snapshot = bert(tmp_path, {"truncation_side": side}, True, {})
    texts = [" ".join(np.resize(["good", "bad", "a"], count)) for count in range(9)]
    pairs, library = [(a, b) for a in texts for b in texts], tokenizer_files.load(snapshot).backend
    library.enable_truncation(length, direction=side)
    assert encode(snapshot, pairs, length)[0] == [pair.ids for pair in library.encode_batch(pairs)]


def test_a_model_with_one_kind_of_segment_gets_no_other(tmp_path):
    config = {"config.json": {"model_type": "bert", "type_vocab_size": 1}}
    assert encode(bert(tmp_path, {}, True, config), [("a", "a")])[1] == [[0] * 5]


def test_a_token_of_the_second_segment_gets_that_segments_vector():
    network, params = tiny.classifier(tiny.checkpoint("bert"))
    ids, own = np.array([[0, 5, 2, 7, 2]]), params["embeddings"]
    swapped = params | {"embeddings": own | {"segments": own["segments"][::-1]}}
    first, second = (
        network.embeddings.apply({"params": given["embeddings"]}, ids, None)
        for given in (params, swapped)
    )
    mixed = ids + SECOND_SEGMENT * np.array([0, 0, 0, 1, 1])
    found = network.embeddings.apply({"params": own}, mixed, None)
    np.testing.assert_allclose(found, np.concatenate([first[:, :3], second[:, 3:]], 1), atol=1e-6)


def test_another_class_of_tokeniser_is_refused(tmp_path):
    snapshot = bert(tmp_path, {"tokenizer_class": "BertJapaneseTokenizer"}, True, {})
    with pytest.raises(InputError, match="tokenises with BertJapaneseTokenizer"):
        tokenizer_files.load(snapshot)


def assert_as_in_transformers(snapshot, export):
    import transformers

    for folder in (snapshot.folder, exported(snapshot, export).folder):
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        for texts in (TEXTS, PAIRS):
            expected = theirs(texts, truncation=True, max_length=9)
            ids, segments = encode(snapshot, texts)
            assert ids == expected["input_ids"]
            assert segments == expected.get("token_type_ids", [[0] * len(row) for row in ids])


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_transformers_gives_the_same_tokens(tmp_path, variant):
    assert_as_in_transformers(bert(tmp_path / "model", *VARIANTS[variant]), tmp_path / "export")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, options, without",
    [
        ("google-bert/bert-base-cased", None, ""),
        ("sentence-transformers/all-MiniLM-L6-v2", {}, ""),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", {}, ""),
        ("FacebookAI/roberta-base", {}, "tokenizer.json"),
        ("FacebookAI/roberta-base", {"add_prefix_space": True}, ""),
        ("FacebookAI/xlm-roberta-base", {}, ""),
    ],
)
def test_published_tokenisers_give_the_same_tokens(tmp_path, name, options, without):
    """With `options` None, the model loses its tokenizer_config.json."""
    left_out = shutil.ignore_patterns("*.safetensors", without)
    folder = shutil.copytree(hub.find(name).folder, tmp_path / "model", ignore=left_out)
    if options is None:
        (folder / "tokenizer_config.json").unlink()
    else:
        tiny.edit(folder / "tokenizer_config.json", **options)
    assert_as_in_transformers(hub.find(str(folder)), tmp_path / "export")
