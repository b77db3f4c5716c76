import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from scipy import special

import robust_clip as rc
from robust_clip._src.errors import InputError
from tests import tiny_models as tiny

TEXTS = pd.DataFrame({"text": np.resize([text for text in tiny.TEXTS if text], 20)})
PICTURES = np.random.RandomState(0).randint(256, size=(20, 20, 24, 3), dtype=np.uint8)
LABELS = np.resize(["no", "yes"], 20)


def exported(command, folder, family, **flags):
    x = TEXTS if family in tiny.OF_TEXT else PICTURES
    flags |= {"model": f"hf:{tiny.FOLDER / family}", "max_steps": 2, "learning_rate": 0.01}
    run = rc.train((x, LABELS), workdir=folder / "run", quiet=True, **flags)
    return run, command("export", workdir=run.workdir, output=folder / "model")


@pytest.mark.slow
def test_frozen_and_learnt_layers_are_both_written_and_nothing_is_replaced(command, tmp_path):
    run, said = exported(command, tmp_path, "bert", train_layers=1, prefix="query: ", max_length=9)
    assert "Put 'query: ' before each text" in said
    found = tiny.checkpoint(tmp_path / "model")
    assert found.config["id2label"] == {"0": "no", "1": "yes"}
    assert (
        json.loads((tmp_path / "model/tokenizer_config.json").read_text())["model_max_length"] == 9
    )
    network, params = tiny.classifier(found, classes=2)
    logits = network.apply({"params": params}, tiny.inputs(found, list("query: " + TEXTS.text)))
    assert_allclose(special.softmax(logits, 1), run.predict_proba(TEXTS), atol=1e-5)
    with pytest.raises(InputError, match="replaces nothing"):
        command("export", workdir=run.workdir, output=tmp_path / "model")


def test_a_model_from_scratch_has_no_class_in_transformers(command, root, tmp_path):
    with pytest.raises(InputError, match="not trained with --model=hf:NAME"):
        command("export", workdir=root / "tests/fixtures/v2/run_auto", output=tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "vit"])
def test_a_pipeline_agrees_on_pairs_and_on_transparent_pictures(command, tmp_path, family):
    import transformers

    model = tiny.copy(family, tmp_path)
    if family == "bert":
        inputs = ["input_ids", "token_type_ids", "attention_mask"]
        tiny.edit(model / "tokenizer_config.json", model_input_names=inputs, truncation_side="left")
        x = TEXTS.assign(text_pair=np.resize(["goal of the league", "tax " * 30], 20))
        task, given, options = "text-classification", x.to_dict("records"), {"truncation": True}
    else:
        x = np.concatenate([PICTURES, PICTURES[::-1, ..., :1]], -1)
        task, given, options = "image-classification", list(map(Image.fromarray, x)), {}
    flags = {"text": "text:text_pair"} if family == "bert" else {}
    run = rc.train((x, LABELS), model=f"hf:{model}", max_steps=2, workdir=tmp_path / "run", **flags)
    command("export", workdir=run.workdir, output=tmp_path / "model")
    found = transformers.pipeline(task, model=str(tmp_path / "model"))(given, top_k=2, **options)
    theirs = [next(one["score"] for one in row if one["label"] == "yes") for row in found]
    assert_allclose(theirs, run.predict_proba(x)[:, 1], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, flags",
    [
        ("bert", {"objective": "auc", "train_layers": 0}),
        ("distilbert", {}),
        ("xlm-roberta", {"train_layers": 1, "max_length": 6}),
        ("vit", {"image_size": 8}),
        ("dinov2", {"train_layers": 1, "image_size": 12}),
        ("resnet", {"clip": "cl"}),
    ],
)
def test_transformers_loads_it_whole_and_predicts_the_same(command, tmp_path, family, flags):
    import torch
    import transformers
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    run, folder = exported(command, tmp_path, family, **flags)[0], tmp_path / "model"
    if family in tiny.OF_TEXT:
        x, kind = TEXTS, transformers.AutoModelForSequenceClassification
        prepare = transformers.AutoTokenizer.from_pretrained(folder)
        inputs = prepare(list(x.text), padding=True, truncation=True, return_tensors="pt")
    else:
        x, kind = PICTURES, transformers.AutoModelForImageClassification
        prepare = AutoImageProcessor.from_pretrained(folder)
        inputs = prepare(list(map(Image.fromarray, x)), return_tensors="pt")
    model, problems = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values()) and model.config.id2label == {0: "no", 1: "yes"}
    with torch.no_grad():
        assert_allclose(model(**inputs).logits.softmax(1), run.predict_proba(x), atol=1e-4)
