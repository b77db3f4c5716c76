import functools
import pathlib
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from robust_clip._src.errors import InputError
from robust_clip.data.features.pipeline import load


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A folder in which real TFDS has prepared a set whose features reveal the label."""
    import tensorflow_datasets as tfds

    class RobustClipToy(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "x": tfds.features.Tensor(shape=(6,), dtype=np.float32),
                "label": tfds.features.ClassLabel(names=["a", "b", "c"]),
                "guess": tfds.features.ClassLabel(num_classes=3),
            }
            features = tfds.features.FeaturesDict(features)
            return tfds.core.DatasetInfo(
                builder=self, features=features, supervised_keys=("x", "label")
            )

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples(120), "test": self._generate_examples(45)}

        def _generate_examples(self, count):
            for i in range(count):
                yield (
                    i,
                    {
                        "x": np.eye(6, dtype=np.float32)[i % 3] + np.float32(i / 1000),
                        "label": i % 3,
                        "guess": i % 2 if count == 120 else -1,
                    },
                )

    folder = str(tmp_path_factory.mktemp("tfds"))
    load("tfds:robust_clip_toy", folder)
    return folder


def test_noisy_and_clean_labels_of_one_set(prepared):
    dataset = load("tfds:robust_clip_toy", prepared, "guess", "label")
    numbers = np.rint(1000 * dataset.train.store[:, -1])
    assert_array_equal([dataset.train.labels, dataset.noisy_labels], [numbers % 3, numbers % 2])
    assert (dataset.classes, len(dataset.test)) == (("a", "b", "c"), 45)


def test_a_prepared_set_is_read_with_its_labels_and_without_tensorflow(prepared):
    dataset = load("tfds:robust_clip_toy", prepared)
    assert (dataset.classes, len(dataset.train), len(dataset.test)) == (("a", "b", "c"), 120, 45)
    assert_array_equal(dataset.train.store.argmax(1), dataset.train.labels)
    assert "tensorflow" not in sys.modules
    assert len(list(pathlib.Path(prepared).glob("*/1.0.0/*.tfrecord-*"))) == 2


def test_streaming_gives_the_run_that_memory_gives(
    prepared, command, final_arrays, tmp_path, monkeypatch
):
    flags = {
        "dataset": "tfds:robust_clip_toy",
        "data_dir": prepared,
        "noise_rate": 0.3,
        "epochs": 2,
    }
    command("train", workdir=tmp_path / "memory", model="linear", **flags)
    from robust_clip.data.datasets import tfds

    monkeypatch.setattr(tfds, "load", functools.partial(tfds.load, most_bytes=0))
    assert not isinstance(load(flags["dataset"], prepared).train.store, np.ndarray)
    command("train", workdir=tmp_path / "stream", model="linear", **flags)
    np.testing.assert_equal(final_arrays(tmp_path / "stream"), final_arrays(tmp_path / "memory"))


def test_a_side_file_of_labels_is_refused(prepared):
    with pytest.raises(InputError, match="reorders"):
        load("tfds:robust_clip_toy", prepared, "noisy_labels.npy")


def test_tfrecords_that_tensorflow_wrote_are_read_without_it(root):
    """The fixture has plain red, green and blue images of several sizes, and no test labels."""
    dataset = load("tfds:swatches", str(root / "tests/fixtures/tfds"))
    assert (dataset.classes, len(dataset.train), len(dataset.test)) == (
        ("red", "green", "blue"),
        9,
        3,
    )
    assert_array_equal(dataset.train.store[:, 63, 63], 255 * np.eye(3)[dataset.train.labels])
    assert "validation split is used" in dataset.notes[-1]
    with pytest.raises(InputError, match="has no 'swatchez'"):
        load("tfds:swatchez", str(root / "tests/fixtures/tfds"))
