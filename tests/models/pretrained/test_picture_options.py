"""The rarer options of a model of pictures are followed, or else refused."""

import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from robust_clip._src.errors import InputError
from robust_clip._src.notes import cautions
from robust_clip.data import sources
from robust_clip.data.features import encoders, pipeline
from robust_clip.data.pictures.crops import Crop
from robust_clip.data.reading import Reading
from robust_clip.models.pretrained.block import Block
from tests import tiny_models as tiny


def with_processor(tmp_path, family, **options):
    folder = tiny.copy(family, tmp_path)
    tiny.edit(folder / "preprocessor_config.json", **options)
    return tiny.checkpoint(folder)


def test_a_size_may_be_a_list(tmp_path):
    crop = Crop.of(with_processor(tmp_path, "dinov2", size=[20, 20], crop_size=[12, 12]))
    assert (crop.side, crop.resized, crop.stretches) == (12, 20, True)


def test_processor_config_json_comes_first(tmp_path):
    folder = tiny.copy("vit", tmp_path)
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": {"size": 8}}))
    assert Crop.of(tiny.checkpoint(folder)).side == 8


@pytest.mark.parametrize(
    "options, message",
    [
        ({"do_resize": False}, "without resizing.*--image_size, such as 16"),
        ({"size": [16, 24]}, "not square"),
        ({"size": "large"}, "has large for a size"),
        ({"size": {"max_height": 16, "max_width": 16}}, "its size is"),
        ({"do_pad": True, "pad_size": 32}, "its pad_size is 32"),
    ],
)
def test_what_cannot_be_followed_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        Crop.of(with_processor(tmp_path, "vit", **options))


def test_a_model_that_does_not_resize_takes_image_size(tmp_path):
    assert Crop.of(with_processor(tmp_path, "vit", do_resize=False), 8).side == 8


def test_the_pooler_has_its_own_activation(tmp_path):
    pooler = {"vit.pooler.dense.weight": np.eye(16), "vit.pooler.dense.bias": np.zeros(16)}
    folder = tiny.copy("vit", tmp_path, lambda arrays: arrays | pooler, pooler_act="relu")
    encode = encoders.of_pictures(encoders.identify(str(folder), pictures=True))
    expected = np.maximum(tiny.EXPECTED["vit"]["vectors"], 0)
    assert_allclose(encode(list(map(Image.open, tiny.PICTURES))), expected, atol=1e-4)


def test_drop_path_skips_whole_branches_and_only_in_training(tmp_path):
    network, params = tiny.classifier(
        tiny.checkpoint(tiny.copy("dinov2", tmp_path, drop_path_rate=0.25))
    )
    x = np.random.RandomState(0).randn(2000, 3, 16).astype(np.float32)

    @jax.jit
    def unchanged(seeds):
        y = Block(network.design).apply({"params": params["layer0"]}, x, x[..., 0] < 9, seeds)
        return (y == x).all((1, 2)).mean()

    seeds = jax.random.bits(jax.random.key(0), (len(x),))
    assert unchanged(None) == 0 and abs(unchanged(seeds) - 0.25**2) < 0.02


@pytest.mark.parametrize("alpha", [0, 255])
def test_a_fine_tuned_model_drops_transparency_and_says_so(alpha):
    x = np.broadcast_to(np.uint8([10, 20, 30, alpha]), (8, 16, 16, 4))
    raw = sources.read((x, np.arange(8) % 2), None, None, None, Reading())
    found = pipeline.featurise(raw, pretrained=str(tiny.FOLDER / "vit"))
    assert (found.train.store[np.arange(8)] == [10, 20, 30]).all()
    assert any("transparent" in text for text in cautions(found.notes)) == (alpha == 0)
