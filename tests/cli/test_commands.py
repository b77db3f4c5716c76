import csv
import json
import os
import pathlib
import shutil

import numpy as np
import pytest

import robust_clip as rc
from robust_clip._src.errors import InputError
from robust_clip.cli.main import COMMANDS, dispatch
from robust_clip.reports import summary


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_one_commands_flags_only(capsys, name):
    with pytest.raises(SystemExit, match="0"):
        dispatch([name, "--help"])
    text = capsys.readouterr().out
    assert "--workdir" in text and "logtostderr" not in text
    assert ("--noise_rate" in text) == (name in ("train", "sweep"))
    assert ("--output" in text) == (name in ("predict", "clean", "export"))


def test_a_mistake_is_one_line_and_a_non_zero_exit(python, tmp_path):
    output = python.run(
        "-m", "robust_clip", "train", "--dataset=absent.csv", f"--workdir={tmp_path}", code=2
    )
    assert output.startswith("Error: --dataset=absent.csv") and output.count("\n") == 1


def test_later_flags_override_a_flag_file(command, blobs, tmp_path):
    (tmp_path / "a.flags").write_text(
        "# A comment\n--hidden=3\n--clip=cl\r\n--epochs=9\n--noaugment\n"
    )
    output = command(
        "train",
        f"--flagfile={tmp_path}/a.flags",
        epochs=2,
        alpha=0.1,
        dataset=blobs(),
        workdir=tmp_path,
    )
    config = json.loads((tmp_path / "config.json").read_text())["config"]
    assert (config["hidden"], config["epochs"], config["augment"]) == ([3], 2, False)
    assert "--alpha has no effect with --loss=ce" in output


RUNS = [("v1", "run"), ("v1", "run_auto"), ("v2", "run_auto"), ("v2", "run_adaptive")]
RUNS += [("v3", "run_auto"), ("v3", "run_adaptive")]
RULES = {"v1": "pooled", "v2": "version2", "v3": "by_class"}
FITS = [("v1", "fit"), ("v1", "fit_quartiles"), ("v2", "fit_mixed")]
FITS += [("v3", "fit_reviewed"), ("v3", "fit_text")]
DATA = {"fit_mixed": "mixed.csv", "fit_reviewed": "tickets.csv"}
DATA |= {"fit_text": "texts.csv", "run_fine_tuned": "texts.csv"}


class TestStoredFolders:
    """Folders written by each format version. They must open in every later release."""

    @pytest.fixture
    def version(self):
        return "v1"

    @pytest.fixture
    def stored(self, root, tmp_path, monkeypatch, version):
        monkeypatch.chdir(shutil.copytree(root / "tests/fixtures" / version, tmp_path / version))
        if (config := pathlib.Path("run_fine_tuned/config.json")).exists():
            # The run names its pretrained model by the folder in which the fixture was made.
            model = shutil.copytree(root / "tests/fixtures/pretrained/bert", tmp_path / "v3/bert")
            config.write_text(config.read_text().replace("/tmp/example/bert", str(model)))

    @pytest.mark.parametrize(("version", "folder"), [*RUNS, *FITS, ("v3", "run_fine_tuned")])
    def test_a_model_predicts_what_it_did(self, stored, command, folder):
        dataset = DATA.get(folder, "data.csv")
        command("predict", workdir=folder, dataset=dataset, output="now.csv")
        with open("now.csv") as now, open(f"{folder}_predictions.csv") as then:
            found, expected = (np.array(list(csv.reader(file))) for file in (now, then))
        assert (found[0] == expected[0]).all() and (found[:, 0] == expected[:, 0]).all()
        np.testing.assert_allclose(
            found[1:, 1:].astype(float), expected[1:, 1:].astype(float), atol=1e-4
        )
        assert "report.html" in command("report", workdir=folder)

    def test_a_run_resumes_to_the_result_that_it_had(self, stored, command, final_arrays):
        expected = final_arrays("run")
        shutil.rmtree("run/checkpoints/6")
        os.remove("run/result.json")
        assert "Resuming from step 4" in command("train", flagfile="run.flags")
        for name, array in final_arrays("run").items():
            np.testing.assert_allclose(array, expected[name], rtol=1e-5, atol=1e-5)

    @pytest.mark.parametrize(("version", "run"), RUNS[1:])
    def test_a_finished_run_keeps_its_rule_and_an_unfinished_one_takes_todays(
        self, stored, command, final_arrays, version, run
    ):
        rule, before = RULES[version], final_arrays(run)
        assert "already finished" in command("train", flagfile=f"{run}.flags")
        os.remove(f"{run}/metrics.jsonl")  # It is made again, with no step taken.
        assert "goes on under" not in command("train", flagfile=f"{run}.flags")
        assert rc.load(run).config["tau_rule"] == rule
        for _ in range(2):  # The second time, config.json is of today's format.
            shutil.rmtree(f"{run}/checkpoints/6")
            os.remove(f"{run}/result.json")
            output = command("train", flagfile=f"{run}.flags")
            assert f"first 4 steps under the rule {rule}, which is gone" in output
        done = rc.load(run)
        assert done.config["tau_rule"] == ("budget" if run == "run_auto" else None)
        assert done.result["calibrated_to"] is None and "disputed_fraction" in done.result
        # Two steps of Adam at 0.1 go on from the stored weights.
        name = "params.output.kernel"
        assert np.abs(final_arrays(run)[name] - before[name]).max() < 0.25

    @pytest.mark.slow
    @pytest.mark.parametrize("version", ["v3"])
    def test_a_fine_tuned_run_resumes(self, stored, command, final_arrays):
        expected = final_arrays("run_fine_tuned")
        shutil.rmtree("run_fine_tuned/checkpoints/6")
        os.remove("run_fine_tuned/result.json")
        assert "Resuming from step 5" in command("train", flagfile="run_fine_tuned.flags")
        for name, array in final_arrays("run_fine_tuned").items():
            np.testing.assert_allclose(array, expected[name], atol=1e-3)

    @pytest.mark.parametrize("version", ["v3"])
    def test_an_unfinished_sweep_ends_as_its_own_release_ended_it(self, stored, command):
        assert "Resuming from step 4" in command("sweep", flagfile="sweep.flags")
        found, expected = (
            [json.loads(line) for line in pathlib.Path(name).read_text().splitlines()]
            for name in ("sweep/metrics.jsonl", "sweep_finished.jsonl")
        )
        for name in ("run", "test_accuracy", "test_auc", "validation_accuracy"):
            assert [run[name] for run in found] == pytest.approx([run[name] for run in expected])

    @pytest.mark.parametrize("version", ["v2"])
    def test_an_earlier_rule_is_not_asked_for_or_swapped_for_plain(self, stored, command):
        with pytest.raises(InputError, match="leave the flag out"):
            command("train", flagfile="run_auto.flags", tau_rule="by_class")
        with pytest.raises(InputError, match=r"--tau_rule=version2 \(now plain\)"):
            command("train", flagfile="run_auto.flags", tau_rule="plain")

    @pytest.mark.slow
    @pytest.mark.parametrize("version", ["v2"])
    def test_a_sweep_keeps_what_it_finished_under_the_old_rules(self, stored, command):
        flags = {"dataset": "data.csv", "hidden": 4, "epochs": 2, "noise_rate": 0.2, "seed": "0,1"}
        finished = {path.parent for path in pathlib.Path("sweep").glob("*/result.json")}
        os.remove(next(path for path in finished if "clip=cl" in path.name) / "result.json")
        for _ in range(2):
            command("sweep", method="supervised,adaptive", clip="none,cl", workdir="sweep", **flags)
        folders = {path.parent for path in pathlib.Path("sweep").glob("*/result.json")}
        assert len(folders) == 6
        assert "version2" in {rc.load(folder).config["tau_rule"] for folder in finished}
        assert {rc.load(new).config["tau_rule"] for new in folders - finished} == {"budget", None}
        for entry in summary.read(pathlib.Path("sweep")):
            assert entry.config["tau_rule"] == rc.load(entry.directory.path).config["tau_rule"]

    def test_a_fit_is_recognised_as_finished(self, stored, command):
        assert "already finished" in command("fit", dataset="data.csv", workdir="fit")

    @pytest.mark.slow
    def test_an_unfinished_fit_is_finished_and_its_parts_are_left(self, stored, command):
        output = command("fit", dataset="data.csv", epochs=1, workdir="fit_unfinished")
        assert "trained again" in output and os.listdir("fit_unfinished/parts")

    @pytest.mark.slow
    def test_a_sweep_keeps_its_runs_and_pools_them_with_new_seeds(self, stored, command):
        flags = {"dataset": "data.csv", "hidden": 4, "epochs": 2, "noise_rate": 0.2}
        command("report", workdir="sweep")
        command("sweep", clip="none", seed=1, workdir="sweep", **flags)
        command("sweep", clip="none,cl", workdir="sweep", **flags)
        command("report", workdir="sweep")
        with open("sweep/report.csv") as file:
            assert [row["finished"] for row in csv.DictReader(file)] == ["2", "1"]
        assert rc.load("sweep/clip=none,seed=0").result["format_version"] == 1
        assert rc.load("sweep/clip=cl,tau=auto,seed=0").config["tau_rule"] == "budget"

    @pytest.mark.slow
    def test_the_two_automatic_rules_are_reported_apart(self, stored, command):
        os.mkdir("both")
        shutil.move("run_auto", "both")
        command("train", flagfile="run_auto.flags", workdir="both/new")
        command("report", workdir="both")
        with open("both/report.csv") as file:
            assert [row["tau_rule"] for row in csv.DictReader(file)] == ["budget", "pooled"]
