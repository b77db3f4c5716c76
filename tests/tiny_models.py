"""The tiny random models in fixtures/pretrained, and what transformers made of them."""

import json
import pathlib
import shutil

import numpy as np
import safetensors.numpy

from robust_clip.data.features import tokens
from robust_clip.data.features.scaling import Scaling
from robust_clip.data.pictures.crops import Crop, CroppedRows
from robust_clip.models.pretrained import hub
from robust_clip.models.pretrained.checkpoint import Checkpoint

FOLDER = pathlib.Path(__file__).parent / "fixtures/pretrained"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
TEXTS, PICTURES = EXPECTED["texts"], sorted(FOLDER.glob("picture*.png"))
OF_TEXT = ("bert", "distilbert", "roberta", "xlm-roberta")
OF_PICTURES = ("vit", "dinov2", "dinov2-gated")


def checkpoint(name):
    return Checkpoint(hub.find(str(FOLDER / name if name in EXPECTED else name)))


def edit(file, **entries):
    file.write_text(json.dumps(json.loads(file.read_text()) | entries))


def copy(name, parent, weights=None, **config):
    """A copy with these entries in its config.json, and its arrays passed through `weights`."""
    folder = pathlib.Path(shutil.copytree(FOLDER / name, parent / name))
    edit(folder / "config.json", **config)
    if weights:
        file = folder / "model.safetensors"
        safetensors.numpy.save_file(weights(safetensors.numpy.load_file(file)), file)
    return folder


def inputs(found, texts=TEXTS, pictures=PICTURES, side=None):
    if found.network(2).reads_text:
        ids = tokens.Tokenizer(found.snapshot, tokens.max_length(found.snapshot, None), "")(texts)
        return ids.filled_to(ids.lengths.max())[np.arange(len(texts))]
    crop = Crop.of(found, side)
    x = CroppedRows(list(pictures), crop)[np.arange(len(pictures))]
    return Scaling.of_crop(crop).on_host(x.astype(float))


def classifier(found, classes=3):
    """The network and its parameters, with the output layer that the file has."""
    network = found.network(classes)
    params, name = found.params(network), found.family.names["head.output"]
    output = {"kernel": found.tensor(f"{name}.weight").T, "bias": found.tensor(f"{name}.bias")}
    return network, params | {"head": params.get("head", {}) | {"output": output}}
