import io
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from robust_clip._src.errors import InputError
from robust_clip._src.randomness import stream
from robust_clip.data import splits
from robust_clip.data.dataset import Split
from robust_clip.data.features.pipeline import load
from robust_clip.data.features.scaling import Scaling

X, Y = np.arange(12.0).reshape(4, 3), np.array([0, 1, 1, 0])


@pytest.fixture
def npz(tmp_path):
    def read(label=None, **arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return load(str(tmp_path / "data.npz"), label=label)

    return read


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (2 * Y - 1, ("-1", "1")),
        (8.0 * Y + 2, ("2", "10")),
        (Y[:, None], ("0", "1")),
        (np.eye(2)[Y], ("0", "1")),
        (np.array([b"no", b"yes"])[Y], ("no", "yes")),
    ],
)
def test_labels_of_any_kind_become_classes(npz, y, classes):
    dataset = npz(X=X, y=y)
    assert (dataset.classes, dataset.train.labels.tolist()) == (classes, Y.tolist())


def test_another_label_array_and_a_class_seen_only_in_the_test_split(npz):
    dataset = npz(
        "noisy", x_train=X, y_train=Y, noisy=2 * Y, x_test=X, y_test=np.array([0, 1, 2, 2])
    )
    assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == (
        [0, 2, 2, 0],
        [0, 1, 2, 2],
    )


def test_channels_first_is_turned_and_said(npz):
    x = np.random.RandomState(0).rand(4, 3, 8, 8)
    dataset = npz(x=x, y=Y)
    assert_array_equal(dataset.train.store[2, 5, 6], x[2, :, 5, 6])
    assert "channels first" in dataset.notes[0]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X.astype(object), "y": Y}, "pickled"),
        ({"features": X, "y": Y}, "no array x_train or x; it has features, y"),
        ({"x": X, "y": Y[:3]}, "one label is needed"),
        ({"x": X, "y": 0 * Y}, "only the class '0'"),
        ({"x": X, "y": np.array([0.1, 0.7, 2.5, 3.1])}, "continuous"),
        ({"x": np.where(X == 7, np.inf, X), "y": Y}, "infinite value in row 2"),
        ({"x": X, "y": Y, "x_test": X[:, :2], "y_test": Y}, "x_test .* has shape"),
    ],
)
def test_bad_arrays(npz, arrays, message):
    with pytest.raises(InputError, match=message):
        npz(**arrays)


def test_a_huge_array_is_refused_from_its_header_and_junk_is_named(tmp_path):
    header, path = io.BytesIO(), tmp_path / "data.npz"
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (10**9, 9)}
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(InputError, match="the limit is 8 GiB"):
        load(str(path))
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(InputError, match="not a readable npz"):
        load(str(path))


def test_a_folder_of_npy_files_is_mapped_and_equals_the_npz(npz, tmp_path):
    np.save(tmp_path / "x_train.npy", X)
    np.save(tmp_path / "y_train.npy", Y)
    dataset = load(str(tmp_path))
    assert not isinstance(dataset.train.store, np.ndarray)
    assert_array_equal(dataset.train.features([3, 0, 3]), X[[3, 0, 3]])
    assert dataset.fingerprint() == npz(x=X, y=Y).fingerprint() != npz(x=X + 1, y=Y).fingerprint()


def test_images_of_any_size_and_mode_beside_stray_files(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 3
    half = np.repeat([0, 200], 32).reshape(8, 8).astype(np.uint8)
    pictures = {
        "cat/a.png": (Image.new("RGB", (8, 8), (10, 20, 30)), {}, [10, 20, 30]),
        "cat/b.PNG": (Image.new("RGBA", (30, 9), (0, 0, 0, 0)), {}, [255] * 3),
        "cat/deep/c.png": (Image.fromarray(np.full((8, 8), 32896, np.uint16)), {}, [128] * 3),
        "dog/d.jpg": (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), {}, [255, 0, 0]),
        "dog/e.png": (Image.fromarray(half), {"exif": turned}, [200] * 3),
    }
    for name, (image, options, _) in pictures.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / name, **options)
    for stray in ("cat/._a.png", "dog/Thumbs.db", "README.txt"):
        (tmp_path / stray).write_text("junk")
    dataset = load(str(tmp_path))
    assert (dataset.ids[1], dataset.train.labels.tolist()) == (list(pictures), [0, 0, 0, 1, 1])
    assert_allclose(
        dataset.train.store[:, 0, 0], [corner for *_, corner in pictures.values()], atol=2
    )
    assert "README.txt, dog/Thumbs.db" in dataset.notes[0]
    (tmp_path / "dog/f.png").write_text("junk")
    with pytest.raises(InputError, match=r"f\.png is not a readable image"):
        load(str(tmp_path))


def test_holding_out_is_stratified_and_keeps_a_lone_example():
    labels = np.repeat([0, 1, 2], [80, 19, 1])
    for seed in range(20):
        kept, held = splits.hold_out(labels, 0.2, stream(seed, "test"))
        assert sorted([*kept, *held]) == list(range(100))
        assert np.bincount(labels[held], minlength=3).tolist() == [16, 4, 0]


def test_making_digits_binary():
    digits = load("digits")
    even = splits.make_binary(digits, ("even",), ())
    assert_array_equal(even.train.labels, digits.train.labels % 2 == 0)
    pair = splits.make_binary(digits, ("3",), ("8",))
    assert pair.classes == ("8", "3")
    assert_array_equal(digits.train.labels[pair.train.rows], np.where(pair.train.labels, 3, 8))
    with pytest.raises(InputError, match="no class 'cat'"):
        splits.make_binary(digits, ("cat",), ())


def test_scaling_survives_offsets_gaps_and_constants():
    class TwoAtATime(Split):
        def blocks(self):
            return (self.features(slice(start, start + 2)) for start in range(0, len(self), 2))

    x = np.array([[1.7e12 + i, i if i else np.nan, 0.1, i == 0] for i in range(9)])
    scaled = Scaling.fit(TwoAtATime(x, np.arange(9), np.zeros(9))).on_host(x)
    assert_allclose(scaled[:, 0], (np.arange(9) - 4) / np.arange(9).std(), atol=1e-4)
    assert_allclose(scaled[0, 1:], [0, 0, 8 / 9], atol=1e-6)
