"""No command deletes or replaces what it did not write."""

import runpy
import shutil

import pandas as pd
import pytest

import robust_clip as rc
from robust_clip._src.errors import InputError
from robust_clip.runs import storage

TRAIN = {"model": "linear", "epochs": 1}


@pytest.fixture
def stored(root, tmp_path):
    return shutil.copytree(root / "tests/fixtures/v1", tmp_path / "v1")


@pytest.mark.parametrize(
    ("name", "file"),
    [
        *(("fit", file) for file in ("model.json", "model.npz", "report.html", "suspects.csv")),
        *(("train", file) for file in ("failure.json", "checkpoints/7/weights", ".lock")),
        ("train", "events.out.tfevents.robust_clip"),
        ("sweep", "result.json"),
    ],
)
def test_a_file_in_the_way_is_named_and_kept(command, blobs, tmp_path, name, file):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("mine")
    with pytest.raises(InputError, match=file.split("/")[0]):
        command(name, dataset=blobs(), workdir=tmp_path)
    assert (tmp_path / file).read_text() == "mine" and not (tmp_path / "config.json").exists()


@pytest.mark.slow
def test_fit_leaves_a_folder_called_parts(command, stored, tmp_path):
    (tmp_path / "parts").mkdir()
    data = shutil.copy(stored / "data.csv", tmp_path / "parts")
    command("fit", dataset=data, workdir=tmp_path, epochs=1)
    assert [path.name for path in (tmp_path / "parts").iterdir()] == ["data.csv"]


@pytest.mark.parametrize("file", ["report.html", "report.md", "report.csv", "report.tex"])
def test_report_replaces_only_its_own_unedited_files(command, stored, file):
    path = stored / "run" / file
    path.write_text("mine")
    with pytest.raises(InputError, match=file):
        command("report", workdir=stored / "run")
    assert list(path.parent.glob("report.*")) == [path]
    path.unlink()
    for _ in range(2):
        command("report", workdir=stored / "run")
    path.write_bytes(edited := path.read_bytes().replace(b"ur", b"UR"))
    with pytest.raises(InputError, match="edited"):
        command("report", workdir=stored / "run")
    assert path.read_bytes() == edited


def test_predictions_that_someone_has_added_to_are_kept(command, stored):
    (stored / "out.csv").write_text("prediction,p_ant,p_bee,checked\nant,1,0,yes\n")
    with pytest.raises(InputError, match="does not hold predictions"):
        command(
            "predict",
            workdir=stored / "run",
            dataset=stored / "data.csv",
            output=stored / "out.csv",
        )


@pytest.mark.parametrize(
    "edit",
    [lambda lines: lines[:-1], lambda lines: [lines[0], b"bee" + lines[1][3:], *lines[2:]]],
    ids=["a line is deleted", "a class is changed"],
)
def test_predictions_are_replaced_only_as_they_were_written(command, stored, edit):
    output = stored / "out.csv"
    flags = {"dataset": stored / "data.csv", "output": output}
    command("predict", workdir=stored / "run_auto", **flags)
    first = output.read_bytes()
    command("predict", workdir=stored / "fit", **flags)
    assert output.read_bytes() != first
    output.write_bytes(edited := b"".join(edit(output.read_bytes().splitlines(keepends=True))))
    with pytest.raises(InputError, match="may have been edited"):
        command("predict", workdir=stored / "fit", **flags)
    assert output.read_bytes() == edited


def test_what_a_killed_write_left_is_removed_but_not_one_under_way(python, tmp_path):
    code = "import os, pathlib, sys; from robust_clip.runs import storage; "
    code += "os.fsync = lambda _: os._exit(9); storage.write(pathlib.Path(sys.argv[1]), 'a')"
    python.run("-c", code, tmp_path / "out.csv", code=9)
    (tmp_path / f".{'0' * 32}.partial").write_text("of an earlier release")
    (tmp_path / ".mine.partial").write_text("mine")
    assert len(list(tmp_path.iterdir())) == 3
    with storage.staged_in(tmp_path) as under_way:
        storage.write(tmp_path / "out.csv", "b")
        assert under_way.exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == [".mine.partial", "out.csv"]


def test_old_checkpoints_go_but_not_a_file_put_among_them(command, stored, monkeypatch):
    monkeypatch.chdir(stored)
    (stored / "run/result.json").unlink()
    shutil.rmtree("run/checkpoints/6")
    shutil.copytree("run/checkpoints/4", "run/checkpoints/2")
    shutil.copytree("run/checkpoints/4", "run/checkpoints/1")
    (stored / "run/checkpoints/1/notes.txt").write_text("mine")
    command("train", flagfile="run.flags")
    assert sorted(path.name for path in stored.glob("run/checkpoints/*")) == ["1", "4", "6"]


def test_a_script_replaces_its_own_results_and_no_others(root, tmp_path):
    from matplotlib.figure import Figure

    shared = runpy.run_path(str(root / "experiments/script.py"))
    script = shared["Experiment"](__file__, "", shared["ScriptFlags"], [f"--output={tmp_path}"])
    shutil.copy(root / "experiments/results/figure1.png", tmp_path)
    script.save_figure("figure1", Figure())
    Figure().savefig(tmp_path / "figure1.png")
    with pytest.raises(InputError, match="lacks the mark of this script"):
        script.save_figure("figure1", Figure())


def test_a_model_with_no_header_predicts_from_any_format_by_position(command, tmp_path):
    table = pd.DataFrame(
        {"a": [0.25, 2.5, 7.5, 1.5, 3.5] * 8, "b": 40 * [0.5], "label": ["x", "y"] * 20}
    )
    table.to_csv(tmp_path / "t.csv", index=False, header=False)
    table[["a", "b"]].to_parquet(tmp_path / "new.parquet")
    flags = {"workdir": tmp_path / "run", "model": "linear", "epochs": 1}
    command("train", "--noheader", dataset=tmp_path / "t.csv", label="column3", **flags)
    run = rc.load(tmp_path / "run")
    found, expected = (run.predict_proba(tmp_path / name) for name in ("new.parquet", "t.csv"))
    assert found.tolist() == expected.tolist()
