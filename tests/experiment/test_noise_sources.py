"""Where a run's noisy labels can come from, and their export."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import robust_clip as rc
from robust_clip._src.errors import InputError
from robust_clip.data.dataset import Dataset, Split
from robust_clip.data.features import pipeline
from robust_clip.data.noise_files import read_labels, read_matrix
from robust_clip.experiment import task
from robust_clip.experiment.loading import Loaded
from robust_clip.experiment.settings import Settings
from robust_clip.runs.access import ANYONE

CLASSES = ("bird", "cat", "dog")
MATRIX = np.array([[0.8, 0.2, 0], [0.1, 0.6, 0.3], [0, 0, 1]])
FRAME = pd.DataFrame(MATRIX, CLASSES, CLASSES)
SHUFFLED = FRAME.iloc[[2, 0, 1], [1, 2, 0]]
QUICK = {"model": "linear", "epochs": 1}


def saved(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.csv", "0.8,0.2,0\n0.1,0.6,0.3\n0,0,1\n"),
        ("m.csv", "Noise\r\n\r\n0,8;0,2;0;\r\n0,1;0,6;0,3;\r\n0;0;1;\r\n"),
        ("m.csv", "0,8;0,2;0,0\n0,1;0,6;0,3\n0,0;0,0;1,0\n"),
        ("m.txt", "80%\t20%\t0%\n10%\t60%\t30%\n0%\t0%\t100%"),
        ("m.txt", saved(lambda file: np.savetxt(file, MATRIX, header="rows are true"))),
        ("m.npy", saved(lambda file: np.save(file, MATRIX))),
        ("m.json", json.dumps(MATRIX.tolist())),
        ("m.csv", pd.DataFrame(MATRIX).to_csv()),
        ("m.csv", pd.DataFrame(MATRIX).to_csv(index=False)),
        ("m.csv", SHUFFLED.to_csv().upper().encode("utf-16")),
        ("m.csv", SHUFFLED.to_csv(index_label=False)),
        ("m.csv", FRAME.iloc[[2, 0, 1], [2, 0, 1]].to_csv(index=False)),
        ("m.xlsx", saved(SHUFFLED.to_excel)),
    ],
    ids=lambda value: "",
)
def test_a_matrix_as_people_save_it(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert_allclose(read_matrix(str(tmp_path / name), CLASSES), MATRIX)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.9,0.1\n0.1,0.9", "2 x 2.*3 classes"),
        ("1,0,0,0\n0,1,0,0\n0,0,1,0\n0,0,0,1", "4 x 4.*3 classes"),
        ("0.8,0.1,0\n0.2,0.6,0\n0,0.3,1", "not stochastic: row 1 sums to 0.9.*transpose"),
        ("80,20,0\n10,60,30\n0,0,100", "divide them by 100"),
        ("1.2,-0.2,0\n0,1,0\n0,0,1", "-0.2 in row 1, column 2"),
        ("1,0,0\n0,one,0\n0,0,1", "'one' on line 2"),
        ("1,0,0\n0,1\n0,0,1", "'' on line 2"),
        ("cat,dog,fox\n1,0,0\n0,1,0\n0,0,1", "names of those classes"),
        ("", "0 x 0"),
    ],
)
def test_a_bad_matrix_is_explained(tmp_path, text, message):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_matrix(str(tmp_path / "m.csv"), CLASSES)


def test_each_kind_of_noise_reaches_the_trainer(blobs, tmp_path):
    def prepare(**settings):
        return task.prepare(Settings.of(dataset=blobs(), **settings))

    clean = prepare().train
    assert_array_equal(prepare(noise="pair", noise_rate=1).train.labels, (clean.labels + 1) % 3)
    x = clean.features(slice(None))
    expected = rc.noise.instance((x - x.mean(0)) / x.std(0), clean.labels, 3, 0.4, 0)
    assert_array_equal(prepare(noise="instance", noise_rate=0.4).train.labels, expected)
    np.savetxt(tmp_path / "m.txt", np.eye(3)[[0, 0, 2]])
    ready = prepare(noise=str(tmp_path / "m.txt"), noise_rate=0.2)
    assert_array_equal(ready.corrupted, clean.labels == 1)
    assert "--noise_rate has no effect" in ready.notes[-1]


@pytest.mark.parametrize(("name", "flipped"), [("mnist", "23567"), ("tfds:cifar10", "23459")])
def test_mnist_and_cifar_get_their_usual_pairs(name, flipped):
    split = Split.whole(np.eye(10), np.arange(10))
    dataset = Dataset(split, split, tuple("0123456789"))
    loaded = Loaded(dataset, pipeline.featurise(dataset), "", None, ANYONE)
    ready = task.prepare(Settings.of(dataset=name, noise="pair", noise_rate=1), lambda *_: loaded)
    assert np.flatnonzero(ready.corrupted).tolist() == list(map(int, flipped))


@pytest.mark.parametrize("suffix", ["csv", "npz"])
def test_clean_labels_are_scored_against_and_never_trained_on(tmp_path, suffix):
    truth = np.array(CLASSES)[np.arange(100) % 3]
    given = np.where(np.arange(100) < 40, "cat", truth)
    x = np.random.RandomState(0).randn(100, 1)
    pd.DataFrame({"x": x[:, 0], "label": given, "truth": truth}).to_csv(tmp_path / "data.csv")
    np.savez(tmp_path / "data.npz", x=x, y=given, truth=truth)
    config = {"dataset": str(tmp_path / f"data.{suffix}"), "clean_label": "truth"}
    ready, names = task.prepare(Settings.of(**config, validation_fraction=0.2)), np.array(CLASSES)
    assert ready.train.example_shape == (1,)
    for split, labels in ((ready.train, given), (ready.validation, given), (ready.test, truth)):
        assert_array_equal(names[split.labels], labels[split.rows])
    assert_array_equal(ready.corrupted, (given != truth)[ready.train.rows])
    binary = task.prepare(Settings.of(**config, positive="cat"))
    assert_array_equal(binary.train.labels, given[binary.train.rows] == "cat")


def test_exported_labels_repeat_the_run(command, final_arrays, tmp_path):
    flags = QUICK | {"dataset": "digits", "validation_fraction": 0.1}
    noise = {"noise": "instance", "noise_rate": 0.3}
    command("train", workdir=tmp_path / "a", **flags, **noise)
    command("train", "--export_labels", workdir=tmp_path / "a", **flags, **noise)
    labels = pd.read_csv(tmp_path / "a/labels.csv")
    trained = labels[labels.split == "train"]
    rate = json.loads((tmp_path / "a/result.json").read_text())["realized_noise_rate"]
    assert (trained.clean_label != trained.given_label).mean() == rate > 0.25
    own = {"noisy_labels": tmp_path / "a/labels.csv", "workdir": tmp_path / "b"}
    command("sweep", "--export_labels", **flags, **own)
    np.testing.assert_equal(final_arrays(tmp_path / "b/seed=0"), final_arrays(tmp_path / "a"))
    assert pd.read_csv(tmp_path / "b/seed=0/labels.csv").equals(labels)
    labels.assign(given_label=labels.clean_label).to_csv(tmp_path / "a/labels.csv")
    with pytest.raises(InputError, match=r"labels\.csv have changed"):
        command("sweep", **flags, **own)


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("label\nDog\ncat\nbird", [2, 1, 0]),
        ("label\n2\n1\n0", [2, 1, 0]),
        ("row;given_label\n2;bird\n0;dog\n1;cat", [2, 1, 0]),
        ("label\ndog\ncat", "2 labels.*3 training rows"),
        ("label\ndog\nfox\ncat", "'fox' for row 1"),
        ("label\n3\n2\n1", "'3' for row 0"),
        ("row,label\n1,dog\n2,cat\n3,cat", "from 0 to 2, and its entry 3 "),
        ("row,label\n1,dog\n1,cat\n0,cat", "distinct .* entry 2 "),
        ("row,Given Label\n0,dog\n1,cat\n2,cat", "no column 'given_label'.*Given Label"),
        ("row,label\n0,dog\n2,cat", "no label for row 1"),
    ],
)
def test_a_file_of_noisy_labels(tmp_path, text, outcome):
    (tmp_path / "y.csv").write_text(text)
    arguments = str(tmp_path / "y.csv"), Split.whole(np.eye(3), np.arange(3)), CLASSES
    if isinstance(outcome, list):
        assert read_labels(*arguments)[0].tolist() == outcome
    else:
        with pytest.raises(InputError, match=outcome):
            read_labels(*arguments)
