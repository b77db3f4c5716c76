import base64
import csv
import json
import pathlib
import re
import shutil
import statistics
import sys

import pandas as pd
import pytest

from robust_clip._src.errors import InputError
from robust_clip.experiment import crossing
from robust_clip.reports import exports

FLAGS = {"hidden": 3, "epochs": 2, "clip": "cl"}
TUNED = {"model": "linear", "epochs": 1, "validation_fraction": 0.2, "workdir": "runs"}
METHODS = """
import functools, jax, robust_clip as rc
class Gce:
    def __init__(self, q=0.5): self.q = q
    def init(self, setup): return ()
    def apply(self, logits, batch, state):
        return (1 - jax.nn.sigmoid(rc.margin(logits, batch.labels)) ** self.q) / self.q, state
class Scaled:
    def __init__(self, by=1.0): self.by = by
    def init(self, setup): return ()
    def apply(self, logits, batch, state):
        return self.by * jax.nn.softplus(-rc.margin(logits, batch.labels)), state
g1, g3 = functools.partial(Gce, q=0.1), functools.partial(Gce, q=0.3)
s1, s2 = functools.partial(Scaled, by=1.0), functools.partial(Scaled, by=2.0)
"""


def test_each_distinct_run_once_and_the_table_is_right(command, blobs, tmp_path):
    flags = FLAGS | {"dataset": blobs(), "workdir": tmp_path, "alpha": "0.2,0.9", "seed": "0,1,2"}
    output = command("sweep", tau="2,2.0,5", **flags)
    files = sorted(tmp_path.glob("tau=2,*/result.json"))
    scores = [100 * json.loads(file.read_text())["test_accuracy"] for file in files]
    assert len(list(tmp_path.glob("*/result.json"))) == 6
    assert f"{statistics.mean(scores):.2f} ± {statistics.stdev(scores) / 3**0.5:.2f}" in output

    written = [file.stat().st_mtime_ns for file in files]
    command("sweep", tau=2, noise_rate="0,0.2", **flags)
    assert [file.stat().st_mtime_ns for file in files] == written
    assert json.loads((tmp_path / "result.json").read_text())["finished"] == 9
    assert "9 of 9 runs finished" in (tmp_path / "report.html").read_text()


def test_a_report_that_cannot_be_written_loses_nothing(command, blobs, tmp_path):
    (tmp_path / "report.md").write_text("mine")
    output = command("sweep", dataset=blobs(), workdir=tmp_path, **FLAGS)
    assert "report was not written" in output and "report.md" in output and "Accuracy" in output
    assert [path.read_text() for path in tmp_path.glob("report.*")] == ["mine"]
    assert json.loads((tmp_path / "result.json").read_text())["finished"] == 1


def test_a_sweep_leaves_a_report_that_has_a_users_names(command, blobs, tmp_path):
    flags = {"dataset": blobs(), "workdir": tmp_path, "hidden": 3, "epochs": 2}
    command("sweep", **flags)
    command("report", workdir=tmp_path, names="CE=Baseline")
    assert "robust-clip report" in command("sweep", seed=1, **flags)
    assert "Baseline" in (tmp_path / "report.tex").read_text()


def test_a_methods_argument_is_one_run_as_1_and_as_1_point_0(command, blobs, mine):
    command("sweep", "--method.q=1,1.0", method="mine:Gce", dataset=blobs(), **TUNED)
    assert len(list(pathlib.Path("runs").glob("*/result.json"))) == 1


@pytest.fixture
def mine(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(METHODS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)


def test_two_methods_that_are_each_tuned_among_names_are_two_rows(command, blobs, mine):
    flags = TUNED | {"dataset": blobs(), "tune": "method"}
    command("sweep", method="mine:g1,mine:g3", **flags)
    command("sweep", method="mine:s1,mine:s2", **flags)
    rows = pd.read_csv("runs/report.csv")
    assert rows.name.tolist() == ["Best of mine:g1, mine:g3", "Best of mine:s1, mine:s2"]
    assert rows.method_chosen.str.startswith("mine:s").tolist() == [False, True]


def test_a_methods_own_arguments_are_swept_tuned_and_remembered(command, blobs, mine):
    flags = TUNED | {"dataset": blobs(), "method": "mine:Gce,supervised", "tune": "method.q"}
    command("sweep", "--method.q=0.3,0.7", **flags)
    results = sorted(pathlib.Path("runs").glob("*/result.json"))
    assert [path.parent.name for path in results] == [
        "method=mine_Gce,method.q=0.3,seed=0",
        "method=mine_Gce,method.q=0.7,seed=0",
        "method=supervised,seed=0",
    ]
    written = [path.stat().st_mtime_ns for path in results]
    output = command("sweep", "--method.q=0.3,0.7,0.9", **flags)
    assert [path.stat().st_mtime_ns for path in results] == written
    assert "0.3, 0.7, 0.9" in output and "report.html" in output
    assert pd.read_csv("runs/report.csv").name.tolist() == ["mine:Gce (q tuned)", "CE"]
    one = TUNED | {"dataset": blobs(), "method": "mine:Gce", "workdir": results[0].parent}
    assert "already finished" in command("train", "--method.q=0.3", **one)
    with pytest.raises(InputError, match=r"--method.q=0.3 \(now unset\)"):
        command("train", **one)


def test_shards_share_the_work_and_changed_data_is_refused(command, blobs, tmp_path):
    data = shutil.copy(blobs(), tmp_path / "a,b.npz")
    flags = FLAGS | {"dataset": data, "workdir": tmp_path / "sweep", "seed": "0,1,2"}
    assert "1 (2 not started)" in command("sweep", shard="1/2", **flags)
    assert "not started" not in command("sweep", shard="0/2", **flags)
    assert not list(flags["workdir"].glob("report.*"))
    shutil.copy(blobs(size=90), data)
    with pytest.raises(InputError, match="have changed"):
        command("sweep", **flags)


@pytest.mark.slow
def test_impossible_combinations_are_skipped_and_named(command, blobs, tmp_path):
    flags = FLAGS | {"dataset": blobs(), "loss": "ce,sce", "clip": "none,cl", "seed": "0,1"}
    output = command("sweep", workdir=tmp_path, **flags)
    assert output.count("Skipped: --clip=cl needs a loss of the margin") == 1
    assert len(list(tmp_path.glob("*/result.json"))) == 6
    command("report", workdir=tmp_path)
    assert "--loss=sce is a loss of the logits" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("loss", "message"), [("hinge,sce", "no link"), ("ce,absent:f", "no module")]
)
def test_a_mistake_stops_a_sweep_before_any_training(command, blobs, tmp_path, loss, message):
    with pytest.raises(InputError, match=message):
        command("sweep", dataset=blobs(), loss=loss, workdir=tmp_path / "sweep", **FLAGS)
    assert not (tmp_path / "sweep").exists()


def test_commas_cross_and_colons_list():
    runs = crossing.cross({"hidden": "4:4,8", "label": r"a\,b", "seed": "0,1"})
    found = [(run.seed, run.values["hidden"]) for run in runs]
    assert found == [(0, (4, 4)), (0, (8,)), (1, (4, 4)), (1, (8,))]
    assert runs[0].label == "a,b"


def test_a_failed_run_does_not_stop_a_sweep_and_the_report_shows_it(command, blobs, tmp_path):
    data, folder = shutil.copy(blobs(), tmp_path / "<b>$x^$.npz"), tmp_path / "sweep"
    values = {"learning_rate": "1e30,0.1", "noise_rate": "0,0.3"}
    command("sweep", dataset=data, workdir=folder, code=1, **FLAGS, **values)
    (folder / "noise_rate=0,learning_rate=0.1,seed=0/result.json").unlink()
    command("report", workdir=folder)

    page = (folder / "report.html").read_text()
    for shown in ("1 of 4 runs finished", "not finite", "Reached epoch 2 of 2", "&lt;b&gt;$x^$"):
        assert shown in page
    assert page.count("data:image/svg+xml") == 6 and "http" not in page.replace("http-equiv", "")
    rows = list(csv.DictReader((folder / "report.csv").read_text().splitlines()))
    result = json.loads(
        (folder / "noise_rate=0.3,learning_rate=0.1,seed=0/result.json").read_text()
    )
    assert [(r["finished"], r["failed"], r["unfinished"]) for r in rows][1:] == [
        ("0", "0", "1"),
        ("0", "1", "0"),
        ("1", "0", "0"),
    ]
    assert float(rows[-1]["test_accuracy_mean"]) == result["test_accuracy"]
    assert r"Symmetric 30\%" in (folder / "report.tex").read_text()
    row = "| Symmetric 0% | CE + CL-clipping (learning rate 1e+30) | - | 0 (1 failed) |"
    assert row in (folder / "report.md").read_text()
    with pytest.raises(InputError, match="holds no run"):
        command("report", workdir=tmp_path / "absent")


def test_the_plot_of_tau_has_plain_numbers_and_its_methods_colour(command, blobs, tmp_path):
    command("sweep", dataset=blobs(), workdir=tmp_path, model="linear", epochs=2, clip="none,cl")
    command("report", workdir=tmp_path)
    page = (tmp_path / "report.html").read_text().split("The tau in force", 1)[1]
    plot = base64.b64decode(re.search('base64,([^"]+)', page)[1]).decode()
    assert "mathdefault" not in plot and "#d55e00" in plot and "#0072b2" not in plot


def test_users_text_stays_text():
    cells = ["=1+1", " @x", "-2+3", "-1", "+1", "a,b", -0.5]
    assert exports.as_csv([cells]) == "'=1+1,' @x,'-2+3,-1,+1,\"a,b\",-0.5\r\n"
    assert r"a\|b \<i\> x_y" in exports.as_markdown([["a|b\n<i> x_y"]])
    assert r"\textbackslash{}input\{x\} 5\% $\pm$" in exports.as_latex([[r"\input{x} 5% ±"]])
