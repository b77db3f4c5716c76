import hashlib
import io
import pickle
import zipfile

import numpy as np
import pytest

from robust_clip._src.errors import InputError
from robust_clip.data.dataset import Dataset, Split
from robust_clip.data.datasets import canonical, cifar_n
from robust_clip.data.datasets.download import Remote
from robust_clip.experiment import task
from robust_clip.experiment.settings import Settings

X = np.random.RandomState(0).randint(256, size=(60, 8, 8, 3), dtype=np.uint8)
TRUTH = np.arange(40) % 10
WORST = np.where(np.arange(40) % 5 < 2, (TRUTH + 1) % 10, TRUTH)


@pytest.fixture
def publish(server, monkeypatch):
    """Serves a file shaped as torch.save writes it, for a CIFAR-10 of 40 and 20 images."""
    splits = Split.whole(X[:40], TRUTH), Split.whole(X[40:], TRUTH[:20])
    monkeypatch.setattr(
        canonical, "read_canonical", lambda *_: Dataset(*splits, tuple("abcdefghij"))
    )
    digest = hashlib.sha256(WORST.astype(np.uint8).tobytes()).hexdigest()
    monkeypatch.setitem(
        cifar_n.SETS["cifar10"], "worst", cifar_n.Labels("worse_label", 0.4, digest)
    )
    monkeypatch.setitem(cifar_n.REMOTES, "cifar10", Remote(f"{server.url}/CIFAR-10_human.pt"))

    def serve(worst):
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            content = {"clean_label": TRUTH, "worse_label": worst}
            archive.writestr("archive/data.pkl", pickle.dumps(content, 2))
        server.files["/CIFAR-10_human.pt"] = buffer.getvalue()

    return serve


def test_the_named_set_and_a_file_of_its_first_rows_give_the_same_run(publish, tmp_path):
    publish(WORST)
    arrays = {"x_train": X[:30], "y_train": TRUTH[:30], "x_test": X[40:55], "y_test": TRUTH[:15]}
    np.savez(tmp_path / "start.npz", y_worst=WORST[:30], **arrays)
    named = {"dataset": "cifar10", "data_dir": tmp_path}
    file = {"dataset": tmp_path / "start.npz"}
    for first, second in (
        ({"label": "worst"}, {"label": "y_worst", "clean_label": "y_train"}),
        ({"noise_rate": 0.5}, {"noise_rate": 0.5}),
    ):
        ours, theirs = (
            task.prepare(Settings.of(**flags, first_rows="20:10", model="linear"))
            for flags in (named | first, file | second)
        )
        assert ours.knows_truth and 0.2 < ours.corrupted.mean() < 0.8
        for part in ("train", "test"):
            a, b = getattr(ours, part), getattr(theirs, part)
            np.testing.assert_equal((a.labels, a.features(...)), (b.labels, b.features(...)))
    assert (len(ours.train), len(ours.test)) == (20, 10)


@pytest.mark.parametrize(
    ("content", "message"), [(WORST[::-1], "not the published"), (print, "asks for .*print")]
)
def test_other_labels_and_code_are_refused(publish, tmp_path, content, message):
    publish(content)
    with pytest.raises(InputError, match=message):
        cifar_n.read("worst", str(tmp_path))


def test_cifar_100n_on_a_copy_laid_out_as_published(tmp_path):
    truth, folder = np.arange(500) % 100, tmp_path / "cifar-100-binary"
    noisy = np.where(np.arange(500) < 201, (truth + 7) % 100, truth)  # The published 40.2%.
    records = np.zeros((500, 2 + 3072), np.uint8)
    records[:, 0], records[:, 1] = truth // 5, truth
    folder.mkdir()
    (folder / "fine_label_names.txt").write_text("\n".join(f"c{i}" for i in range(100)))
    (folder / "train.bin").write_bytes(records.tobytes())
    (folder / "test.bin").write_bytes(records[:100].tobytes())

    def prepare(clean, label="noisy"):
        with zipfile.ZipFile(tmp_path / "CIFAR-100_human.pt", "w") as archive:
            content = {"clean_label": clean, "noisy_label": noisy}
            archive.writestr("archive/data.pkl", pickle.dumps(content, 2))
        flags = {"dataset": "cifar100", "data_dir": tmp_path, "model": "linear"}
        return task.prepare(Settings.of(**flags, label=label))

    ready = prepare(truth)
    assert ready.train.labels.tolist() == noisy.tolist() and ready.corrupted.sum() == 201
    assert ready.knows_truth and ready.test.labels.tolist() == list(range(100))
    with pytest.raises(InputError, match="not the published"):
        prepare(truth[::-1])  # As in the file that follows TFDS's order.
    with pytest.raises(InputError, match="cifar100 has the human labels noisy"):
        prepare(truth, "worst")
