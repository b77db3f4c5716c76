"""Lists of photographs and the published sets that are such lists, on small made-up copies."""

import json
import signal

import numpy as np
import pytest
from PIL import Image

import robust_clip as rc
from robust_clip._src.errors import InputError, Stopped
from robust_clip.data import sources
from robust_clip.data.datasets import photo_sets
from robust_clip.data.features import pipeline
from robust_clip.data.pictures.crops import Crop
from robust_clip.data.reading import Reading
from robust_clip.runs import recorder
from robust_clip.training import devices


def picture(path, label, size=(20, 14)):
    """Its red says its label."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (20 * (label % 12), 90, 90)).save(path)


def write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def shown(split):
    """The label that each picture shows, modulo 12."""
    return (split.features(slice(None))[:, 0, 0, 0] / 20).round().astype(int).tolist()


def animal10n(root):
    for folder, count in (("training", 20), ("testing", 10)):
        for index in range(count):
            picture(root / folder / f"{index % 10}_img_{index}.jpg", index % 10, (64, 64))


def clothing1m(root, lists="."):
    names = [f"images/{index % 10}/{index:02}/{index},{7 * index}.jpg" for index in range(30)]
    for index, name in enumerate(names):
        picture(root / name, index % 3)
    write(root / lists / "category_names_eng.txt", ["T-Shirt", "Shirt", "Knitwear"])
    write(root / lists / "noisy_train_key_list.txt", names[:18][::-1])
    write(root / lists / "clean_test_key_list.txt", names[24:])
    # Some test pictures have a noisy label too, which must not be the one that is scored.
    noisy = [f"{name} {(i + (i >= 24)) % 3}" for i, name in enumerate(names[:27])]
    write(root / lists / "noisy_label_kv.txt", noisy)
    clean = [f"{name} {i % 3}" for i, name in enumerate(names) if i >= 18]
    write(root / lists / "clean_label_kv.txt", clean)


def webvision(root):
    write(root / "info/synsets.txt", [f"n{index:08} crane, Grus" for index in range(60)])
    labels = [0, 1, 2, 49, 50, 59] * 2
    for engine in ("google", "flickr"):
        names = [f"{engine}/q{label:04}/{index}.jpg" for index, label in enumerate(labels)]
        write(root / f"info/train_filelist_{engine}.txt", map("{} {}".format, names, labels))
        for name, label in zip(names, labels, strict=True):
            picture(root / name, label)
    write(root / "info/val_filelist.txt", [f"val{i:06}.jpg {y}" for i, y in enumerate(labels[:6])])
    for index, label in enumerate(labels[:6]):
        picture(root / f"val_images_256/val{index:06}.jpg", label)


@pytest.mark.parametrize(
    ("name", "make", "sizes", "side", "last_class"),
    [
        ("animal10n", lambda root: animal10n(root / "raw_image"), (20, 10), 64, "guinea pig"),
        ("clothing1m", clothing1m, (18, 6), 224, "Knitwear"),
        ("clothing1m", lambda root: clothing1m(root, "annotations"), (18, 6), 224, "Knitwear"),
        ("webvision", webvision, (24, 6), 224, "n00000059 crane"),
        ("webvision50", lambda root: webvision(root / "webvision"), (8, 4), 224, "n00000049 crane"),
    ],
)
def test_each_picture_of_a_published_layout_has_its_own_label(
    tmp_path, name, make, sizes, side, last_class
):
    make(tmp_path)
    dataset = pipeline.load(name, str(tmp_path))
    assert (len(dataset.train), len(dataset.test)) == sizes and dataset.classes[-1] == last_class
    for split in (dataset.train, dataset.test):
        assert split.example_shape == (side, side, 3)
        assert shown(split) == (split.labels % 12).tolist()


def test_a_set_that_is_absent_or_incomplete_is_refused(tmp_path, monkeypatch):
    assert tuple(photo_sets.SETS) == sources.PHOTO_SETS
    with pytest.raises(InputError, match=r"noisy_label, unpack it.*noisy_label_kv.txt"):
        pipeline.load("clothing1m", str(tmp_path))
    webvision(tmp_path)
    (tmp_path / "flickr").rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match=r"Most pictures that .*flickr.txt names are missing"):
        pipeline.load("webvision", str(tmp_path))
    (tmp_path / "info/val_filelist.txt").write_text("val000000.jpg 60\n")
    with pytest.raises(InputError, match="the label '60', which is not a number from 0 to 59"):
        pipeline.load("webvision50", str(tmp_path))
    (tmp_path / "info/val_filelist.txt").unlink()
    with pytest.raises(InputError, match=r"needs .*val_filelist.txt, which is missing"):
        pipeline.load("webvision50", str(tmp_path))

    monkeypatch.chdir(tmp_path)
    for label in (0, 1):
        picture(tmp_path / f"animal10n/mine{label}/a.png", label)
    assert pipeline.load("animal10n").classes == ("mine0", "mine1")


@pytest.mark.parametrize(
    ("file", "text", "encoding"),
    [
        ("a.txt", "my cat.png guinea pig\nin/é.JPG wolf\n", "utf-8"),
        ("a.txt", '\r\n"my cat.png"\t"guinea pig" \r\n\r\nin\\é.JPG   wolf', "utf-16"),
        ("a.csv", "id;label;file\n1;guinea pig;my cat.png\n2;wolf;in/é.JPG\n", "utf-8-sig"),
    ],
)
def test_a_list_is_read_however_it_was_saved(tmp_path, file, text, encoding):
    picture(tmp_path / "my cat.png", 0)
    picture(tmp_path / "in/é.JPG", 1)
    (tmp_path / file).write_bytes(text.encode(encoding))
    dataset = pipeline.load(f"list:{tmp_path / file}", reading=Reading(image_size=8))
    assert dataset.classes == ("guinea pig", "wolf") and shown(dataset.train) == [0, 1]
    assert list(dataset.ids[1]) == ["my cat.png", "in/é.JPG"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png 0\n\nb.png,1\n", "line 3: 'b.png,1' is not the path"),
        ("a.png 0 17\n", "line 1"),
        ("a.png 0\nb.png 1\n", "Most pictures that .* are missing"),
        ("", "no labels"),
    ],
)
def test_a_list_that_could_be_misread_is_refused(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        pipeline.load(f"list:{tmp_path}/a.txt")


def test_the_crop_is_the_middle_224_of_256_and_a_strip_is_not_blown_up():
    x = np.random.RandomState(0).randint(256, size=(256, 300, 3), dtype=np.uint8)
    np.testing.assert_equal(Crop.usual(None)(Image.fromarray(x)), x[16:240, 38:262])
    strip = Image.new("RGB", (3_000_000, 1), "red")
    assert Crop.usual(None)(strip).mean((0, 1)).tolist() == [255, 0, 0]


@pytest.fixture
def damaged(tmp_path):
    """Two lists. The training pictures 3, 10 and 17 are damaged, and the test picture 25."""
    random = np.random.RandomState(0)
    for index in range(28):
        pixels = random.randint(80, size=(40, 50, 3)) + 160 * (index % 2)
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{index}.jpg")
    (tmp_path / "3.jpg").write_bytes((tmp_path / "3.jpg").read_bytes()[:700])
    (tmp_path / "10.jpg").write_text("<html>Not found</html>")
    (tmp_path / "17.jpg").unlink()
    (tmp_path / "25.jpg").write_bytes(b"")
    for name, rows in (("train", range(20)), ("test", range(20, 28))):
        write(tmp_path / f"{name}.txt", [f"{row}.jpg {row % 2}" for row in rows])
    flags = {"dataset": f"list:{tmp_path}/train.txt:{tmp_path}/test.txt", "image_size": 8}
    return flags | {"model": "linear", "batch_size": 4, "epochs": 3, "example_history": True}


def test_damaged_pictures_are_named_and_skipped_and_the_run_resumes_exactly(
    damaged, tmp_path, monkeypatch, final_arrays, command, caplog
):
    run = rc.train(**damaged, workdir=tmp_path / "whole")
    names = [str(tmp_path / f"{row}.jpg") for row in (10, 17, 25, 3)]
    assert run.result["damaged_pictures"] == names and run.result["test_accuracy"] == 1
    assert all(f"{name} cannot be read" in caplog.text for name in names)
    assert "Left out 4 pictures" in run.result["warnings"][0]
    assert run.examples.file[run.examples.mean_margin.isna()].tolist() == [
        "3.jpg",
        "10.jpg",
        "17.jpg",
    ]

    save = recorder.Recorder.save
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(recorder.Recorder, "save", lambda *a: (save(*a), signal.raise_signal(15)))
        rc.train(**damaged, workdir=tmp_path / "broken", checkpoint_seconds=0)
    assert rc.train(**damaged, workdir=tmp_path / "broken").result["damaged_pictures"] == names
    np.testing.assert_equal(final_arrays(tmp_path / "broken"), final_arrays(tmp_path / "whole"))

    write(tmp_path / "new.txt", ["24.jpg", "25.jpg", "27.jpg"])
    output = tmp_path / "p.csv"
    said = command(
        "predict", workdir=run.workdir, dataset=f"list:{tmp_path}/new.txt", output=output
    )
    rows = [line.split(",") for line in output.read_text().splitlines()[1:]]
    assert [(row[0], row[-1]) for row in rows] == [("0", "24.jpg"), ("1", "27.jpg")]
    assert "Left out 1 picture" in said


@pytest.mark.slow
def test_an_accelerator_and_mixup_skip_the_same_pictures(damaged, monkeypatch):
    streamed = rc.train(**damaged, mixup=1)
    monkeypatch.setattr(devices, "is_accelerator", lambda: True)
    kept = rc.train(**damaged, mixup=1)
    assert kept.history == [pytest.approx(record, abs=1e-5) for record in streamed.history]
    assert kept.result["damaged_pictures"] == streamed.result["damaged_pictures"]


def test_an_encoder_gets_only_the_sound_pictures(damaged):
    dataset = pipeline.load(damaged["dataset"], reading=Reading(encoder="none"))
    assert (len(dataset.train), len(dataset.test)) == (17, 7) and "3.jpg" not in dataset.ids[1]
    assert any("Left out 4 pictures" in str(note) for note in dataset.notes)


def test_a_folder_streams_at_a_given_size_and_skips_too(tmp_path):
    for index in range(12):
        picture(tmp_path / f"{index % 2}/{index}.png", 9 * (index % 2))
    (tmp_path / "0/4.png").write_bytes(b"junk")
    result = rc.train(tmp_path, image_size=8, model="linear", epochs=1).result
    assert result["damaged_pictures"] == [str(tmp_path / "0/4.png")]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "make"), [("animal10n", animal10n), ("webvision50", webvision)])
def test_the_recipes_take_steps(command, root, tmp_path, name, make):
    make(tmp_path)
    small = {"width": 1, "max_steps": 2, "batch_size": 4, "image_size": 32}
    recipe = f"--flagfile={root}/experiments/flags/{name}.flags"
    command("train", recipe, data_dir=tmp_path, workdir=tmp_path / "run", **small)
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert result["steps"] == 2 and result["realized_noise_rate"] is None


def test_the_colon_of_a_windows_drive_separates_no_lists():
    with pytest.raises(InputError, match=r"txt: C:\\sets\\train\.txt is not a file"):
        sources.read(r"list:C:\sets\train.txt:D:/test.txt")
