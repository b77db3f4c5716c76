import gzip
import hashlib
import io
import struct
import tarfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from robust_clip._src.errors import InputError
from robust_clip.data.datasets import canonical
from robust_clip.data.datasets.download import Remote
from robust_clip.data.features.pipeline import load

IMAGES = np.random.RandomState(0).randint(256, size=(12, 28, 28), dtype=np.uint8)
LABELS = np.array([5, 0, 4, 1, 9, 2, 1, 3, 6, 7, 8, 0], np.uint8)


def idx(array):
    return (
        bytes([0, 0, 8, array.ndim])
        + struct.pack(f">{array.ndim}I", *array.shape)
        + array.tobytes()
    )


@pytest.fixture
def serve(server, monkeypatch):
    """Points every named set at the loopback server, and serves the given bodies for one."""
    monkeypatch.setattr("time.sleep", lambda _: None)  # Between the tries of a download.
    for name, remotes in canonical.SOURCES.items():
        monkeypatch.setitem(
            canonical.SOURCES, name, [Remote(f"{server.url}/{r.name}") for r in remotes]
        )

    def publish(name, bodies):
        pairs = list(zip(canonical.SOURCES[name], bodies, strict=True))
        server.files.update({f"/{remote.name}": body for remote, body in pairs})
        canonical.SOURCES[name] = [
            Remote(r.url, len(b), hashlib.sha256(b).hexdigest()) for r, b in pairs
        ]

    publish("mnist", [gzip.compress(idx(a)) for a in (IMAGES, LABELS, IMAGES[:3], LABELS[:3])])
    return publish


def test_mnist_is_downloaded_once_and_found_directly_or_in_its_subfolder(serve, server, tmp_path):
    load("mnist", tmp_path)
    server.files.clear()
    for folder in (tmp_path, tmp_path / "mnist"):
        dataset = load("mnist", folder)
        assert_array_equal(dataset.train.store[..., 0], IMAGES)
        assert_array_equal(dataset.test.labels, LABELS[:3])
    with pytest.raises(InputError, match="holds mnist"):
        load("fashion_mnist", tmp_path / "mnist")


@pytest.mark.parametrize("fault", ["cut short", "altered", "absent"])
def test_a_failed_download_leaves_nothing_and_says_what_to_put_where(
    serve, server, tmp_path, fault
):
    path = "/train-labels-idx1-ubyte.gz"
    good = server.files.pop(path)
    faults = {
        "cut short": {path: (good[:9], len(good))},
        "altered": {path: good[::-1]},
        "absent": {},
    }
    server.files.update(faults[fault])
    with pytest.raises(InputError, match=rf"(?s)Put these files in {tmp_path}/mnist.*{path}.*t10k"):
        load("mnist", tmp_path)
    assert [file.name for file in (tmp_path / "mnist").iterdir()] == ["train-images-idx3-ubyte.gz"]
    server.files[path] = good
    assert_array_equal(load("mnist", tmp_path).train.labels, LABELS)


def test_a_download_is_tried_again(serve, server, tmp_path, monkeypatch):
    missing = dict([server.files.popitem()])
    monkeypatch.setattr("time.sleep", lambda _: server.files.update(missing))
    assert len(load("mnist", tmp_path).test) == 3


def test_unpacked_files_are_read_and_damaged_ones_named(serve, tmp_path):
    for remote, array in zip(canonical.SOURCES["mnist"], (IMAGES, LABELS) * 2, strict=True):
        (tmp_path / remote.name.removesuffix(".gz")).write_bytes(idx(array))
    assert len(load("mnist", tmp_path).test) == 12
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(idx(IMAGES)[:-1])
    with pytest.raises(InputError, match="t10k-images-idx3-ubyte cannot be read"):
        load("mnist", tmp_path)


@pytest.mark.parametrize(
    ("name", "folder", "names", "batches", "label"),
    [
        (
            "cifar10",
            "cifar-10-batches-bin",
            "batches.meta.txt",
            [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"],
            [1],
        ),
        ("cifar100", "cifar-100-binary", "fine_label_names.txt", ["train", "test"], [19, 1]),
    ],
)
def test_cifar_archives(serve, tmp_path, name, folder, names, batches, label):
    planes = np.random.RandomState(0).randint(256, size=(3, 32, 32), dtype=np.uint8)
    members = {f"{b}.bin": bytes(label) + planes.tobytes() for b in batches} | {
        names: b"ant\nbee\n\n"
    }
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for member, data in members.items():
            entry = tarfile.TarInfo(f"{folder}/{member}")
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    serve(name, [buffer.getvalue()])
    dataset = load(name, tmp_path)
    assert (len(dataset.train), dataset.classes[dataset.test.labels[0]]) == (
        len(batches) - 1,
        "bee",
    )
    assert_array_equal(dataset.test.store[0, 5, 7], planes[:, 5, 7])


def test_sizes_and_checksums_are_those_that_tfds_records():
    import importlib.metadata

    tfds = importlib.metadata.distribution("tensorflow-datasets")
    for name, remotes in canonical.SOURCES.items():
        recorded = tfds.locate_file(f"tensorflow_datasets/url_checksums/{name}.txt").read_text()
        assert all(f"{r.url}\t{r.size}\t{r.sha256}" in recorded for r in remotes)
