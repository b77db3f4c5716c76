"""What each format version stored, in tests/fixtures. It must open whole in every later release."""

import json
import os
import pathlib
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import robust_clip as rc
from robust_clip._src.errors import InputError
from robust_clip.reports import summary
from robust_clip.runs import formats, migrations
from robust_clip.runs.run_directory import RunDirectory

VERSIONS = ["v1", "v2", "v3", "v4"]
# Each stored model, and the data of its predictions.
MODELS = {
    "v1/run": "data.csv",
    "v1/run_auto": "data.csv",
    "v1/fit": "data.csv",
    "v1/fit_quartiles": "data.csv",
    "v2/run_auto": "data.csv",
    "v2/run_adaptive": "data.csv",
    "v2/fit_mixed": "mixed.csv",
    "v3/run_auto": "data.csv",
    "v3/run_adaptive": "data.csv",
    "v3/run_fine_tuned": "texts.csv",
    "v3/fit_reviewed": "tickets.csv",
    "v3/fit_text": "texts.csv",
    "v4/run_auto": "mixed.csv",
    "v4/fit_reviewed": "mixed.csv",
    "v4_targets/run_tags": "tags.csv",
    "v4_targets/run_tokens": "words.conll",
    "v4_targets/run_preference": "pairs.csv",
}
RETIRED_RULES = [
    ("v1", "run_auto", "pooled"),
    ("v2", "run_auto", "version2"),
    ("v2", "run_adaptive", "version2"),
    ("v3", "run_auto", "by_class"),
    ("v3", "run_adaptive", "by_class"),
]
SWEEP = {"dataset": "data.csv", "hidden": 4, "epochs": 2, "noise_rate": 0.2, "workdir": "sweep"}


@pytest.fixture
def enter(root, tmp_path, monkeypatch):
    """Works in a copy of one folder of the fixtures."""

    def copy(name):
        monkeypatch.chdir(shutil.copytree(root / "tests/fixtures" / name, tmp_path / "stored"))
        for config in pathlib.Path().glob("run_*/config.json"):
            # A run names its pretrained model by the folder in which the fixture was made.
            if "/tmp/example/bert" in (text := config.read_text()):
                model = tmp_path / "stored/bert"
                shutil.copytree(root / "tests/fixtures/pretrained/bert", model, dirs_exist_ok=True)
                config.write_text(text.replace("/tmp/example/bert", str(model)))

    return copy


@pytest.fixture
def assert_predicts_as_stored(command):
    def check(workdir, dataset):
        command("predict", workdir=workdir, dataset=dataset, output="now.csv")
        found, expected = pd.read_csv("now.csv"), pd.read_csv(f"{workdir}_predictions.csv")
        pd.testing.assert_frame_equal(found, expected, rtol=0, atol=1e-4)

    return check


def cut_short(run, last_step):
    shutil.rmtree(f"{run}/checkpoints/{last_step}")
    os.remove(f"{run}/result.json")


def standing(workdir):
    """A fit's decisions, by row."""
    table = pd.read_csv(f"{workdir}/all_decisions.csv", keep_default_na=False)
    return dict(zip(table.row, table.label, strict=True))


@pytest.mark.parametrize("version", VERSIONS)
def test_every_config_json_is_read_in_todays_shape(root, version):
    shapes = {
        "train": (formats.TrainDescription, formats.TrainData),
        "fit": (formats.FitDescription, formats.FitData),
        "sweep": (formats.SweepDescription, None),
    }
    for path in (root / "tests/fixtures" / version).rglob("config.json"):
        stored = RunDirectory(path.parent).description()
        whole, data = shapes[stored["command"]]
        assert set(stored) == whole.__required_keys__, path
        assert data is None or set(stored["data"]) == data.__required_keys__, path
        for run in stored.get("runs", {}).values():
            assert set(run) == formats.PlannedRun.__required_keys__, path


@pytest.mark.parametrize(("model", "dataset"), MODELS.items())
def test_a_model_predicts_what_it_did(enter, assert_predicts_as_stored, command, model, dataset):
    version, workdir = model.split("/")
    enter(version)
    assert_predicts_as_stored(workdir, dataset)
    assert "report.html" in command("report", workdir=workdir)


class TestPretrainedModels:
    """These were begun before models were read as transformers reads them.

    Their BERT has a stale shard, a stray file, and options that its tokenizer.json contradicts.
    Their ViT has do_resize=false, and their icons are transparent.
    """

    @pytest.fixture(autouse=True)
    def _enter(self, enter, monkeypatch, tmp_path):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        enter("v4_pretrained")
        for config in pathlib.Path().glob("run_*/config.json"):
            config.write_text(config.read_text().replace("/tmp/example/v4p", os.getcwd()))

    @pytest.mark.parametrize(
        ("run", "dataset"),
        [("run_joined", "pairs.csv"), ("run_encoder", "pairs.csv"), ("run_white", "icons.npz")],
    )
    def test_each_keeps_its_preprocessing_and_its_hash(
        self, assert_predicts_as_stored, run, dataset
    ):
        assert_predicts_as_stored(run, dataset)

    def test_its_command_still_matches_and_its_export_says_what_it_did(self, command):
        assert "already finished" in command("train", flagfile="run_white.flags")
        assert "on white" in command("export", workdir="run_white", output="white")
        assert "Join the columns" in command("export", workdir="run_joined", output="joined")
        options = json.loads(pathlib.Path("joined/tokenizer_config.json").read_text())
        assert options["truncation_side"] == "right"


class TestRuns:
    @pytest.mark.parametrize(
        ("version", "run", "steps", "tolerance"),
        [
            ("v1", "run", (4, 6), 1e-5),
            ("v4", "run_auto", (6, 9), 1e-5),
            pytest.param("v3", "run_fine_tuned", (5, 6), 1e-3, marks=pytest.mark.slow),
        ],
    )
    def test_a_run_resumes_to_the_weights_that_it_had(
        self, enter, command, final_arrays, version, run, steps, tolerance
    ):
        enter(version)
        expected = final_arrays(run)
        assert "already finished" in command("train", flagfile=f"{run}.flags")
        cut_short(run, steps[1])
        assert f"Resuming from step {steps[0]}" in command("train", flagfile=f"{run}.flags")
        assert final_arrays(run).keys() == expected.keys()
        for name, array in final_arrays(run).items():
            assert_allclose(array, expected[name], rtol=1e-5, atol=tolerance)

    def test_an_unfinished_run_ends_as_its_own_release_ended_it(
        self, enter, command, assert_predicts_as_stored
    ):
        enter("v4")
        assert "Resuming from step 6" in command("train", flagfile="run_unfinished.flags")
        assert_predicts_as_stored("run_unfinished", "data.csv")

    @pytest.mark.parametrize(("version", "run", "rule"), RETIRED_RULES)
    def test_a_finished_run_keeps_its_rule_and_an_unfinished_one_takes_todays(
        self, enter, command, final_arrays, version, run, rule
    ):
        enter(version)
        before = final_arrays(run)
        assert "already finished" in command("train", flagfile=f"{run}.flags")
        assert rc.train(flagfile=f"{run}.flags").config["tau_rule"] == rule
        os.remove(f"{run}/metrics.jsonl")  # It is made again, with no step taken.
        assert "goes on under" not in command("train", flagfile=f"{run}.flags")
        assert rc.load(run).config["tau_rule"] == rule
        for _ in range(2):  # The second time, config.json is of today's format.
            cut_short(run, 6)
            output = command("train", flagfile=f"{run}.flags")
            assert f"first 4 steps under the rule {rule}, which is gone" in output
        done = rc.load(run)
        assert done.config["tau_rule"] == ("budget" if run == "run_auto" else None)
        assert done.result["calibrated_to"] is None and "disputed_fraction" in done.result
        assert any("which is gone" in warning for warning in done.result["warnings"])
        # Two steps of Adam at 0.1 go on from the stored weights.
        name = "params.output.kernel"
        assert np.abs(final_arrays(run)[name] - before[name]).max() < 0.25

    def test_a_retired_rule_is_not_asked_for_or_swapped_for_plain(self, enter, command):
        enter("v2")
        with pytest.raises(InputError, match="leave the flag out"):
            command("train", flagfile="run_auto.flags", tau_rule="by_class")
        with pytest.raises(InputError, match=r"--tau_rule=version2 \(now plain\)"):
            command("train", flagfile="run_auto.flags", tau_rule="plain")

    @pytest.mark.slow
    def test_the_two_automatic_rules_are_reported_apart(self, enter, command):
        enter("v1")
        os.mkdir("both")
        shutil.move("run_auto", "both")
        command("train", flagfile="run_auto.flags", workdir="both/new")
        command("report", workdir="both")
        assert pd.read_csv("both/report.csv").tau_rule.tolist() == ["budget", "pooled"]

    @pytest.mark.parametrize(
        ("seed", "fingerprint", "counts"), [(1, "other", [2]), (0, "other", [1, 1]), (0, None, [1])]
    )
    def test_runs_with_no_source_are_pooled_unless_they_show_that_their_data_differed(
        self, enter, seed, fingerprint, counts
    ):
        enter("v1")
        shutil.copytree("run", "both/a")
        config = shutil.copytree("run", pathlib.Path("both/b")) / "config.json"
        stored = json.loads(config.read_text())
        stored["config"]["seed"] = seed
        stored["data"]["fingerprint"] = fingerprint or stored["data"]["fingerprint"]
        config.write_text(json.dumps(stored))
        groups = summary.groups(summary.read(pathlib.Path("both")))
        assert [len(group.entries) for group in groups] == counts

    def test_a_runs_suspects_gain_the_columns_that_they_lacked(self, root):
        stored = pd.read_csv(root / "tests/fixtures/v3/run_adaptive/suspects.csv")
        found = migrations.suspects(stored.copy())
        assert list(found)[:5] == ["row", "given_label", "suggested_label", "score", "flagged"]
        rows = stored.itertuples()
        assert found.flagged.tolist() == [
            row.score > 0.5 and row.suggested_label != row.given_label for row in rows
        ]
        assert found.note.isna().all()


class TestSweeps:
    @pytest.mark.parametrize(("version", "step"), [("v3", 4), ("v4", 6)])
    def test_an_unfinished_sweep_ends_as_its_own_release_ended_it(
        self, enter, command, version, step
    ):
        enter(version)
        assert f"Resuming from step {step}" in command("sweep", flagfile="sweep.flags")
        found, expected = (
            pd.read_json(name, lines=True)
            for name in ("sweep/metrics.jsonl", "sweep_finished.jsonl")
        )
        shown = expected.filter(regex="^(run|test_accuracy|test_auc|validation_accuracy)$")
        pd.testing.assert_frame_equal(found[shown.columns], shown, rtol=1e-6)

    def test_runs_that_were_tuned_in_one_workdir_still_compete(self, enter, command):
        enter("v4")
        command("report", workdir="sweep")
        assert pd.read_csv("sweep/report.csv").name.tolist() == ["Tuned loss"]

    @pytest.mark.slow
    def test_a_sweep_keeps_what_it_finished_under_the_old_rules(self, enter, command):
        enter("v2")
        finished = {path.parent for path in pathlib.Path("sweep").glob("*/result.json")}
        os.remove(next(path for path in finished if "clip=cl" in path.name) / "result.json")
        for _ in range(2):
            command("sweep", method="supervised,adaptive", clip="none,cl", seed="0,1", **SWEEP)
        folders = {path.parent for path in pathlib.Path("sweep").glob("*/result.json")}
        assert len(folders) == 6
        assert "version2" in {rc.load(folder).config["tau_rule"] for folder in finished}
        assert {rc.load(new).config["tau_rule"] for new in folders - finished} == {"budget", None}
        for entry in summary.read(pathlib.Path("sweep")):
            assert entry.config["tau_rule"] == rc.load(entry.directory.path).config["tau_rule"]

    @pytest.mark.slow
    def test_todays_rule_is_a_new_run_if_it_is_asked_for_by_name(self, enter, command):
        enter("v2")
        command("sweep", clip="cl", tau_rule="budget", seed=1, **SWEEP)
        runs = summary.read(pathlib.Path("sweep"))
        rules = [e.config["tau_rule"] for e in runs if e.config["clip"] == "cl" and e.seed == 1]
        assert rules == ["version2", "budget"]

    @pytest.mark.slow
    def test_a_sweep_keeps_its_runs_and_pools_them_with_new_seeds(self, enter, command):
        enter("v1")
        tex = pathlib.Path("sweep/report.tex")
        tex.write_text(edited := tex.read_text().replace("none", "Baseline"))
        command("sweep", clip="none", seed=1, group="none", calibrate=False, **SWEEP)
        assert tex.read_text() == edited and "Baseline" in edited
        assert len(summary.groups(summary.read(pathlib.Path("sweep")))[0].entries) == 2
        command("sweep", clip="none,cl", **SWEEP)
        command("report", workdir="sweep")
        assert pd.read_csv("sweep/report.csv").finished.tolist() == [2, 1]
        assert rc.load("sweep/clip=none,seed=0").result["format_version"] == 1
        assert rc.load("sweep/clip=cl,tau=auto,seed=0").config["tau_rule"] == "budget"

    @pytest.mark.slow
    def test_a_stored_run_keeps_its_split_and_a_new_one_is_reported_apart(self, enter, command):
        enter("v3")
        flags = {"flagfile": "sweep.flags", "seed": 1, "workdir": "sweep/seed=1"}
        with pytest.raises(InputError, match=r"--group=none \(now patient_id\)"):
            command("train", group="patient_id", **flags)
        output = command("train", **flags)
        assert "keeps its split" in output and "Resuming from step 4" in output
        for _ in range(2):
            assert "keeps its split" in command("sweep", flagfile="sweep.flags", seed="0,1,3")
        rows = json.loads(pathlib.Path("sweep/result.json").read_text())["groups"]
        counts = {row["settings"]["group"]: len(row["runs"]) for row in rows}
        assert counts == {"none": 3, "auto": 1}


class TestFits:
    def test_a_fit_loads_and_is_recognised_as_finished(self, enter, command):
        enter("v1")
        run, expected = rc.load("fit"), pd.read_csv("fit_predictions.csv")
        assert run.predict(pd.read_csv("data.csv")).tolist() == expected.prediction.tolist()
        assert run.suspects.score.is_monotonic_decreasing
        assert "already finished" in command("fit", dataset="data.csv", workdir="fit")

    @pytest.mark.slow
    def test_an_unfinished_fit_is_finished_and_its_parts_are_left(self, enter, command):
        enter("v1")
        output = command("fit", dataset="data.csv", epochs=1, workdir="fit_unfinished")
        assert "trained again" in output and os.listdir("fit_unfinished/parts")

    def test_version_2_keeps_its_decisions_but_only_for_its_own_data(
        self, enter, quick_fits, command
    ):
        enter("v2/fit_reviewed")
        flags = {"dataset": "data.csv", "workdir": "run", "epochs": 1}
        assert "already finished" in command("fit", decisions="decisions.csv", **flags)
        command("clean", workdir="run", output="clean.csv")
        assert pd.read_csv("clean.csv").label.fillna("")[:3].tolist() == ["b", "", "a"]
        pd.read_csv("data.csv").sort_values(["label", "x"]).to_csv("sorted.csv", index=False)
        with pytest.raises(InputError, match="only by number"):
            command("clean", workdir="run", dataset="sorted.csv", output="other.csv")
        pathlib.Path("more.csv").write_text("row,label\n5,b\n")
        command("fit", decisions="more.csv", **flags)
        assert standing("run") == {0: "b", 1: "<drop>", 5: "b"}

    def test_version_3_keeps_its_drops_and_its_checks(self, enter, quick_fits, command):
        enter("v3")
        workdir = pathlib.Path("fit_reviewed")
        flags = {"dataset": "tickets.csv", "workdir": workdir, "ignore": "account", "epochs": 20}
        output = command("fit", decisions="page_applied.csv", **flags)
        assert "already finished" in output and "show the columns of --ignore" in output
        command("clean", workdir=workdir, decisions="page_saved.csv", output="out.csv")
        assert (
            pathlib.Path("out.csv").read_bytes() == pathlib.Path("tickets_clean.csv").read_bytes()
        )
        assert "Measured on 24 random rows" in command("fit", decisions="page_saved.csv", **flags)
        saved = pd.read_csv("page_saved.csv").fillna({"label": "<drop>"})
        assert standing(workdir) == dict(zip(saved.row, saved.label, strict=True))
        assert (saved.label == "<drop>").sum() == 2
        assert not any(b"ACCT" in file.read_bytes() for file in workdir.iterdir())

    def test_version_4_keeps_its_review_and_goes_on_with_it(self, enter, quick_fits, command):
        enter("v4")
        flags = {"dataset": "mixed.csv", "encoder": "none", "ignore": "account", "epochs": 1}
        flags["workdir"], before = "fit_reviewed", standing("fit_reviewed")
        assert "already finished" in command("fit", decisions="decisions.csv", **flags)
        command("clean", workdir="fit_reviewed", output="out.csv")
        assert pathlib.Path("out.csv").read_bytes() == pathlib.Path("mixed_clean.csv").read_bytes()
        row = min(set(range(96)) - set(before))
        pathlib.Path("more.csv").write_text(f"row,label\n{row},billing\n")
        assert "Measured on 24 random rows" in command("fit", decisions="more.csv", **flags)
        assert standing("fit_reviewed") == before | {row: "billing"}


@pytest.mark.parametrize("version", VERSIONS)
def test_a_pickled_estimator_opens_and_is_pickled_again_as_files(root, version):
    stored = root / "tests/fixtures" / version
    model = pickle.loads((stored / "estimator.pickle").read_bytes())
    expected, x = (
        pd.read_csv(stored / "estimator_predictions.csv"),
        pd.read_csv(stored / "data.csv"),
    )
    again = pickle.dumps(model)
    assert again.count(b"robust_clip") == 1
    for opened in (model, pickle.loads(again)):
        assert_allclose(opened.predict_proba(x), expected[model.classes_], atol=1e-5)
        assert_allclose(opened.label_scores_, expected.score)
        assert opened.get_params().keys() == rc.RobustClassifier().get_params().keys()


def test_a_fit_that_was_read_as_latin_1_unasked_can_still_be_cleaned(enter, quick_fits, command):
    enter("v4")
    table = pd.read_csv("mixed.csv").assign(town="Z\x81rich")  # cp1252 has no such byte.
    table.to_csv("latin.csv", index=False, encoding="latin-1")
    command("fit", dataset="latin.csv", encoding="latin-1", encoder="none", workdir="latin")
    stored = json.loads((config := pathlib.Path("latin/config.json")).read_text())
    stored["config"]["encoding"] = None
    stored["data"]["notes"] += ["Warning: latin.csv is not Unicode, so it is read as latin-1."]
    config.write_text(json.dumps(stored))
    command("clean", workdir="latin", output="out.csv")
    assert pathlib.Path("out.csv").read_bytes() == pathlib.Path("latin.csv").read_bytes()
