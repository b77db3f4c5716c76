import jax
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from robust_clip._src.errors import InputError
from robust_clip.data.features.scaling import Scaling
from robust_clip.data.pictures.crops import Crop
from robust_clip.models.pretrained import hub
from robust_clip.models.pretrained.resnet import PretrainedResNet
from tests import tiny_models as tiny


def with_its_own_head(name, native=True):
    """The model, its weights, and its logits for the three pictures."""
    snapshot = hub.find(str(name))
    stored = safetensors.numpy.load_file(snapshot.fetch(["model.safetensors"])[0])
    head = {"kernel": stored["classifier.1.weight"].T, "bias": stored["classifier.1.bias"]}
    model = PretrainedResNet.of(snapshot, len(head["bias"]), native=native)
    weights, crop = model.pretrained(), Crop.of_processor(snapshot, "ConvNext", None)
    weights["params"]["head"] = head
    x = np.stack([crop(Image.open(file)) for file in tiny.PICTURES]).astype(float)
    return (
        model,
        weights,
        jax.jit(model.apply)(weights, Scaling.of_crop(crop).on_host(x))[0],
    )


@pytest.mark.parametrize("native", [True, False])
def test_it_matches_transformers_and_is_stored_as_it_was(native):
    model, weights, logits = with_its_own_head(tiny.FOLDER / "resnet", native)
    assert_allclose(logits, tiny.EXPECTED["resnet"]["logits"], atol=1e-4)
    theirs = safetensors.numpy.load_file(tiny.FOLDER / "resnet/model.safetensors")
    ours = model.as_stored(weights)
    assert set(ours) == set(theirs)
    for name, array in ours.items():
        assert_array_equal(array, theirs[name], strict=True)


@pytest.mark.parametrize(
    "config, message",
    [
        ({"downsample_in_bottleneck": True}, "its downsample_in_bottleneck is True"),
        ({"depths": [2, 2]}, r"do not fit.*stages.0.layers.1.* is missing"),
        ({"depths": [1, 1]}, "more than 1 layers"),
    ],
)
def test_one_that_would_compute_something_else_is_refused(tmp_path, config, message):
    with pytest.raises(InputError, match=message):
        PretrainedResNet.of(hub.find(str(tiny.copy("resnet", tmp_path, **config))), 2).check()


@pytest.mark.slow
def test_the_real_resnet_50_matches_transformers():
    import torch
    import transformers
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    model, _, logits = with_its_own_head("microsoft/resnet-50")
    theirs = transformers.AutoModelForImageClassification.from_pretrained(model.snapshot.folder)
    prepare = AutoImageProcessor.from_pretrained(model.snapshot.folder)
    with torch.no_grad():
        inputs = prepare([Image.open(file) for file in tiny.PICTURES], return_tensors="pt")
        assert_allclose(logits, theirs(**inputs).logits, atol=1e-4)
