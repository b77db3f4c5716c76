"""MNIST, Fashion-MNIST, CIFAR and digits, from the files in which their authors publish them."""

import gzip
import math
import pathlib
import tarfile
import zlib

import numpy as np

from robust_clip._src.errors import InputError
from robust_clip.data.dataset import Dataset, Split
from robust_clip.data.datasets import Request
from robust_clip.data.datasets.download import (
    Remote,
    cache_folder,
    download,
    is_url,
    local_folder,
    mirror,
)

_MNIST = "https://storage.googleapis.com/cvdf-datasets/mnist/"
_FASHION = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
_CIFAR = "https://www.cs.toronto.edu/~kriz/"
_IDX = [
    f"{split}-{kind}-ubyte"
    for split in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]


def _idx_files(site: str, *checks: tuple[int, str]) -> list[Remote]:
    return [Remote(f"{site}{name}.gz", *check) for name, check in zip(_IDX, checks, strict=True)]


# Sizes and checksums are those that tensorflow-datasets 4.9 records.
SOURCES = {
    "mnist": _idx_files(
        _MNIST,
        (9912422, "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"),
        (28881, "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"),
        (1648877, "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"),
        (4542, "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"),
    ),
    "fashion_mnist": _idx_files(
        _FASHION,
        (26421880, "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"),
        (29515, "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"),
        (4422102, "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"),
        (5148, "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"),
    ),
    "cifar10": [
        Remote(
            f"{_CIFAR}cifar-10-binary.tar.gz",
            170052171,
            "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        )
    ],
    "cifar100": [
        Remote(
            f"{_CIFAR}cifar-100-binary.tar.gz",
            168513733,
            "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        )
    ],
}

# The folder in the archive, the label bytes before each image, the class names, then the batches.
_CIFAR_LAYOUT = {
    "cifar10": (
        "cifar-10-batches-bin",
        1,
        ["batches.meta.txt", *(f"data_batch_{i}.bin" for i in range(1, 6)), "test_batch.bin"],
    ),
    "cifar100": ("cifar-100-binary", 2, ["fine_label_names.txt", "train.bin", "test.bin"]),
}
_DAMAGED = (OSError, EOFError, ValueError, zlib.error, tarfile.TarError)
# The two IDX sets share their file names, and are told apart by their first labels.
_FIRST_LABELS = {"mnist": [5, 0, 4, 1, 9, 2, 1, 3], "fashion_mnist": [9, 0, 0, 3, 0, 2, 7, 2]}


def load(request: Request) -> Dataset:
    request.refuse_clean_label()
    request.refuse_label()
    if request.source == "digits":
        return read_digits()
    return read_canonical(request.source, request.data_dir)


def read_digits() -> Dataset:
    """The 1,797 8x8 digits that come with scikit-learn (Alpaydin and Kaynak; UCI)."""
    from sklearn.datasets import load_digits  # noqa: PLC0415 - it takes a second to import.

    digits = load_digits()
    images = digits.images[..., None].astype(np.uint8)
    return Dataset(Split.whole(images, digits.target), None, tuple("0123456789"))


def read_canonical(name: str, data_dir: str | None) -> Dataset:
    """Reads a set from `data_dir` or its subfolder of that name, downloading what is missing."""
    root = folder_for(name, SOURCES[name], data_dir)
    return _read_cifar(name, root) if name in _CIFAR_LAYOUT else _read_idx_set(name, root)


def folder_for(name: str, files: list[Remote], data_dir: str | None) -> pathlib.Path:
    """Where on a disk to look for a set. A bucket's files are first copied to the cache."""
    if is_url(data_dir):
        mirror(files, str(data_dir), name)
        return cache_folder()
    root = local_folder(data_dir or cache_folder())
    if root.is_file():
        raise InputError(f"--data_dir={root} is a file; it must be a folder.")
    return root


def _read_idx_set(name: str, root: pathlib.Path) -> Dataset:
    def find(folder: pathlib.Path) -> list[pathlib.Path | None]:
        # Browsers unpack the files, and some mirrors write a dot before "idx".
        spellings = ([f"{stem}.gz", stem, stem.replace("-idx", ".idx")] for stem in _IDX)
        return [next((folder / n for n in ns if (folder / n).is_file()), None) for ns in spellings]

    folder = root if any(find(root)) and not any(find(root / name)) else root / name
    if labels_file := find(folder)[1]:
        for other, first in _FIRST_LABELS.items():
            if other != name and _read_idx(labels_file, 1)[:8].tolist() == first:
                raise InputError(
                    f"{folder} holds {other}, whose file names are the same as {name}'s. Give "
                    f"--data_dir a folder for {name}."
                )
    download([r for r, path in zip(SOURCES[name], find(folder), strict=True) if not path], folder)
    paths = [path for path in find(folder) if path]
    splits = []
    for images_file, labels_file in (paths[:2], paths[2:]):
        images, labels = _read_idx(images_file, 3), _read_idx(labels_file, 1)
        if len(images) != len(labels) or labels.max() > 9:
            raise InputError(
                f"{labels_file} does not hold a digit for each image of {images_file}."
            )
        splits.append(Split.whole(images[..., None], labels))
    return Dataset(splits[0], splits[1], tuple("0123456789"))


def _read_idx(path: pathlib.Path, axes: int) -> np.ndarray:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        if data[:4] != bytes([0, 0, 8, axes]):
            raise ValueError("it is not an IDX file of bytes")
        shape = np.frombuffer(data, ">u4", axes, offset=4).tolist()
        if not 0 < math.prod(shape) == len(data) - 4 - 4 * axes:
            raise ValueError("its length does not match its header")
        return np.frombuffer(data, np.uint8, offset=4 + 4 * axes).reshape(shape)
    except _DAMAGED as error:
        raise _damaged(path, error) from error


def _read_cifar(name: str, root: pathlib.Path) -> Dataset:
    (remote,), (unpacked, label_bytes, members) = SOURCES[name], _CIFAR_LAYOUT[name]
    places = [p for d in (root / name, root) for p in (d / unpacked, d, d / remote.name)]
    path = next((p for p in places if p.is_file() or (p / members[-1]).is_file()), None)
    if path is None:
        download([remote], root / name)
        path = root / name / remote.name
    try:
        names, *batches = _read_members(path, members)
        classes = tuple(names.decode().split())
        splits = []
        for data in (b"".join(batches[:-1]), batches[-1]):
            records = np.frombuffer(data, np.uint8).reshape(-1, label_bytes + 3 * 32 * 32)
            images = records[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            labels = records[:, label_bytes - 1]
            if labels.max() >= len(classes):
                raise ValueError(f"it has a label of {labels.max()}")
            splits.append(Split.whole(np.ascontiguousarray(images), labels))
    except _DAMAGED as error:
        raise _damaged(path, error) from error
    return Dataset(splits[0], splits[1], classes)


def _read_members(path: pathlib.Path, members: list[str]) -> list[bytes]:
    if path.is_dir():
        return [(path / member).read_bytes() for member in members]
    found = {}
    with tarfile.open(path) as archive:
        for entry in archive:
            member = entry.name.rsplit("/", 1)[-1]
            if member in members and (file := archive.extractfile(entry)):
                found[member] = file.read()
    if missing := [member for member in members if member not in found]:
        raise ValueError(f"it lacks {missing[0]}")
    return [found[member] for member in members]


def _damaged(path: pathlib.Path, error: Exception) -> InputError:
    return InputError(f"{path} cannot be read ({error}). Delete it to download it again.")
