"""Settings are chosen on held-out noisy labels, for each method, noise and seed."""

import dataclasses
import json
import types

import numpy as np
import pandas as pd
import pytest

import robust_clip as rc
from robust_clip._src.errors import InputError
from robust_clip.experiment.settings import Settings
from robust_clip.reports import report, summary, tuning

DEFAULTS = Settings().to_json()
QUICK = {"model": "linear", "epochs": 2, "validation_fraction": 0.2, "noise_rate": 0.3}


def entry(validation, tune=("tau", "elr_strength"), resolved=(), **given):
    """A run whose test accuracy ranks it the other way round. With no score, it has failed."""
    run = validation and types.SimpleNamespace(
        result={"validation_accuracy": validation, "test_accuracy": 1 - validation}, history=[]
    )
    config = DEFAULTS | given | dict(resolved)
    data = {"fingerprint": "", "source": {"examples": "a", "noisy_labels": ""}}
    return summary.Entry(str(given), config, given, data, None, run, "diverged", tune)


def test_each_method_noise_and_seed_keeps_its_best_on_validation():
    random, entries, best = np.random.RandomState(0), [], set()
    ways = [("tau", {"clip": "cl"}), ("elr_strength", {"method": "elr"})]
    for flag, way in ways:
        for rate, seed in ((0.2, 0), (0.2, 1), (0.4, 0), (0.4, 1)):
            scores = random.uniform(0.1, 0.9, 3)
            rivals = [
                entry(score, noise_rate=rate, seed=seed, **way, **{flag: value})
                for score, value in zip(scores, (2.0, 5.0, 10.0), strict=True)
            ]
            entries += rivals
            best.add(rivals[scores.argmax()].name)
    plain = entry(0.5, noise_rate=0.2, seed=0)
    assert {e.name for e in tuning.select([*entries, plain]).entries} == best | {plain.name}
    rows = report.numbers(entries)
    assert [row["finished"] for row in rows] == [2] * 4
    assert {row["name"] for row in rows} == {"CE + CL-clipping (tau tuned)", "ELR (strength tuned)"}


@pytest.mark.parametrize(
    ("scores", "warning"),
    [
        ({10.0: 0.7, 2.0: 0.6, 5.0: 0.5}, "1 of 1 seeds chose --tau=10, the largest value tried"),
        ({5.0: 0.5, 2.0: 0.7, 10.0: 0.6}, "--tau=2, the smallest"),
        ({5.0: 0.7, 2.0: 0.6, 10.0: 0.7}, None),
        ({2.0: 0.5, 5.0: 0.7, "inf": 0.6}, None),
        ({2.0: 0.5, 5.0: 0.6, "auto": 0.7}, None),
        ({2.0: 0.5, 5.0: 0.6, 10.0: None}, "1 of the 3 runs to choose from failed"),
        ({2.0: 0.5}, "do not try two values"),
    ],
)
def test_a_doubtful_choice_is_named(scores, warning):
    entries = [
        entry(score, ["tau"], {"tau_rule": "budget" if tau == "auto" else None}, tau=tau)
        for tau, score in scores.items()
    ]
    selection = tuning.select(entries)
    assert len(selection.entries) == 1 and len(selection.warnings) == bool(warning)
    assert not warning or warning in selection.warnings[0]


def test_a_flag_that_is_off_or_does_not_apply_still_competes():
    mixup = [entry(0.7, ["mixup"], {"mixup": None}, mixup=0.0), entry(0.6, ["mixup"], mixup=0.2)]
    selection = tuning.select(mixup)
    assert selection.chosen()[1][1:] == ["mixup", "0, 0.2", "0 (seed 0)"] and not selection.warnings
    clips = [
        entry(0.6, ["clip"], {"tau": None}, clip="none", tau=2.0),
        entry(0.7, ["clip"], clip="cl", tau=2.0),
    ]
    assert [kept.name for kept in tuning.select(clips).entries] == [clips[1].name]


def contest(flag, scores, **given):
    """The runs of one sweep that tuned this flag."""
    runs = [entry(score, [flag], **given, **{flag: value}) for value, score in scores.items()]
    return [dataclasses.replace(run, rivals={flag: list(scores)}) for run in runs]


@pytest.mark.parametrize(
    ("flag", "sweeps", "names"),
    [
        (
            "method",
            [["m:g1", "m:g3"], ["m:s1", "m:s2"]],
            ["Best of m:g1, m:g3", "Best of m:s1, m:s2"],
        ),
        ("method", [["m:g1", "m:g3"], ["m:g3", "m:g5"]], ["Tuned method"]),
        ("method", [["m:a", "m:b"], ["m:c", "m:d"], ["m:b", "m:c"]], ["Tuned method"]),
        ("method", [["m:g1", "m:g3"], ["elr"]], ["Best of m:g1, m:g3", "ELR"]),
        ("loss", [["ce", "gce"], ["sce", "anl"]], ["Best of CE, GCE", "Best of SCE, ANL"]),
        (
            "model",
            [["m:a", "m:b"], ["m:c", "m:d"]],
            ["CE (model best of m:a, m:b)", "CE (model best of m:c, m:d)"],
        ),
        ("learning_rate", [[0.1, 0.2], [0.3, 0.4]], ["CE (learning rate tuned)"]),
        ("tau", [[2.0, 5.0], ["auto"]], ["CE (tau tuned)"]),
    ],
)
def test_names_compete_only_if_they_were_swept_together_and_numbers_always(flag, sweeps, names):
    runs = {run.name: run for values in sweeps for run in contest(flag, dict.fromkeys(values, 0.5))}
    assert [row["name"] for row in report.numbers(list(runs.values()))] == names


def test_each_of_a_users_methods_is_tuned_by_its_own_arguments():
    runs = [
        entry(0.6, ["method.q", "method.a"], method="m:Gce", **{"method.q": 0.3}),
        entry(0.7, ["method.q", "method.a"], method="m:Gce", **{"method.q": 0.7}),
        entry(0.9, ["method.q", "method.a"], method="m:Sce", **{"method.a": 1}),
        entry(0.8, ["method.q", "method.a"], method="m:Sce", **{"method.a": 2}),
        entry(0.5, ["method.q", "method.a"], method="supervised"),
    ]
    rows = report.numbers(runs)
    assert [row["name"] for row in rows] == ["m:Gce (q tuned)", "m:Sce (a tuned)", "CE"]
    assert [row["test_accuracy_mean"] for row in rows] == pytest.approx([0.3, 0.1, 0.5])
    assert [row["method.q_chosen"] for row in rows] == ["0.7", "", ""]


@pytest.mark.slow
def test_a_workdir_remembers_what_is_tuned_and_a_range_can_be_widened(command, blobs, tmp_path):
    flags = QUICK | {"dataset": blobs(), "workdir": tmp_path, "seed": "0,1"}
    output = command("sweep", learning_rate="1e-5,1e-2", tune="learning_rate", **flags)
    assert "the end of the range" in output and "Chosen" in output
    command("sweep", learning_rate=0.3, tune="learning_rate", **flags)
    command("sweep", learning_rate=0.3, **flags)
    command("report", workdir=tmp_path)
    runs = [[rc.load(path) for path in tmp_path.glob(f"*seed={seed}")] for seed in (0, 1)]
    runs = [sorted(found, key=lambda run: run.config["learning_rate"]) for found in runs]
    best = [max(found, key=lambda run: run.result["validation_accuracy"]) for found in runs]
    (row,) = pd.read_csv(tmp_path / "report.csv").itertuples()
    assert row.test_accuracy_mean == pytest.approx(
        np.mean([r.result["test_accuracy"] for r in best])
    )
    assert row.learning_rate_chosen == " ".join(str(r.config["learning_rate"]) for r in best)
    assert json.loads((tmp_path / "result.json").read_text())["tuned"] == [
        run.workdir.name for run in best
    ]
    assert "1e-05, 0.01, 0.3" in (tmp_path / "report.html").read_text()

    command("sweep", learning_rate="1e-5,1e-2,0.3", tune="none", **flags)
    command("report", workdir=tmp_path)
    assert len(pd.read_csv(tmp_path / "report.csv")) == 3


def test_python_lists_the_runs_kept(blobs):
    found = rc.sweep(
        blobs(), learning_rate=[1e-5, 0.3], seed=[0, 1], tune=["learning_rate"], **QUICK
    )
    assert len(found) == 4 and len(found.table) == 1
    assert [(r.config["seed"], r.config["learning_rate"]) for r in found.tuned] == [
        (0, 0.3),
        (1, 0.3),
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tune": "tau", "validation_fraction": 0}, "Add --validation_fraction"),
        ({"tune": "taus"}, "Did you mean tau"),
        ({"tune": "tau,epochs"}, "no flag tau,epochs"),
        ({"tune": "noise_rate"}, "cannot choose it"),
        ({"tune": "seed"}, "cannot choose it"),
    ],
)
def test_what_cannot_be_tuned_is_refused_before_training(command, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        command("sweep", workdir=tmp_path / "sweep", **QUICK | flags)
    assert not (tmp_path / "sweep").exists()


def test_seeds_that_were_tuned_under_an_earlier_rule_are_not_pooled_with_new_ones():
    entries = [
        entry(0.5 + rate, ["learning_rate"], {"tau_rule": rule}, learning_rate=rate, seed=seed)
        for seed, rule in enumerate(["by_class", "budget"])
        for rate in (0.1, 0.2)
    ]
    entries[:2] = [dataclasses.replace(old, retired=["tau_rule"]) for old in entries[:2]]
    groups = summary.groups(tuning.select(entries).entries)
    assert [len(group.entries) for group in groups] == [1, 1]
