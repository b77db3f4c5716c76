"""`train --checked`: a few true labels teach the model how the others go wrong."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import robust_clip as rc
from robust_clip._src.errors import InputError
from robust_clip.experiment import folds, task, teaching
from robust_clip.experiment.settings import Settings
from tests import tiny_models as tiny

NAMES, TRUTH = np.array(["cat", "dog", "wolf"]), np.arange(900) % 3
_RANDOM = np.random.RandomState(0)
X = 3.5 * np.eye(3)[TRUTH] + _RANDOM.randn(900, 3)
# Most wolves are labelled dogs, so a model of the labels never says wolf.
GIVEN = np.where((TRUTH == 2) & (_RANDOM.rand(900) < 0.7), 1, TRUTH)
FRAME = pd.DataFrame(X.round(4)).add_prefix("x").assign(label=NAMES[GIVEN])[:600]
TEST = pd.DataFrame(X.round(4)).add_prefix("x").assign(label=NAMES[TRUTH])[600:]
CHECKS = {row: NAMES[TRUTH[row]] for row in range(120)}
QUICK = {"model": "linear", "learning_rate": 0.05, "epochs": 10, "quiet": True}


def train(dataset=FRAME, **flags):
    return rc.train(dataset, **{"test_data": TEST, "checked": CHECKS} | QUICK | flags)


def prepare(dataset=FRAME, **flags):
    return task.prepare(
        Settings.of(dataset=dataset, **{"test_data": TEST, "checked": CHECKS} | flags)
    )


def test_checks_teach_more_than_their_own_rows():
    replaced = FRAME.assign(label=[CHECKS.get(row, label) for row, label in FRAME.label.items()])
    run = train()
    assert (
        run.result["test_accuracy"]
        > 0.95
        > 0.85
        > train(replaced, checked=None).result["test_accuracy"]
    )
    suspects = run.suspects.set_index("row").sort_index()
    assert np.mean(suspects.suggested_label == NAMES[TRUTH[:600]]) > 0.96
    assert (
        suspects.note[:120].tolist()
        == np.where(GIVEN == TRUTH, "confirmed", "corrected")[:120].tolist()
    )
    assert not suspects.flagged[:120].any() and run.result["checked_examples"] == 120


@pytest.mark.parametrize(
    "flags",
    [
        {"model": "mlp", "hidden": 8},
        {"judge": X[:600], "method": "adaptive"},
        {"judge": X[:600], "objective": "ber", "optimizer": "adam", "epochs": 60},
    ],
    ids=["folds", "a method of hard labels", "balanced error"],
)
def test_any_model_method_and_objective_gains(flags):
    assert train(**flags).result["test_accuracy"] > 0.93


def test_a_pretrained_model_is_judged_by_its_own_features():
    truth = np.resize(["bank", "goal"], 120)
    given = np.where(np.arange(120) % 10 < 6, "bank", truth)
    frame = pd.DataFrame({"text": [f"the {word} is a {word}" for word in truth], "label": given})
    flags = {"model": f"hf:{tiny.FOLDER / 'roberta'}", "checked": dict(enumerate(truth[:40]))}
    ready = prepare(frame, test_data=frame, **flags)
    assert_array_equal(ready.judged.verdicts.suggested, np.arange(120) % 2)
    assert ready.describe()["judge"]["revision"] == tiny.checkpoint("roberta").snapshot.revision


def test_rows_with_no_label_are_learnt_from():
    blank = FRAME.assign(label=FRAME.label.where(FRAME.index % 4 == 0))
    for flags in ({}, {"model": "mlp", "hidden": 8}):
        run = train(blank, **flags)
        assert run.config["unlabelled"] and run.result["test_accuracy"] > 0.9
        assert len(run.suspects) == 600 and run.result["checked_examples"] == 120


def test_a_judge_alone_gives_rows_with_no_label_a_class():
    labels = pd.Series(NAMES[TRUTH[:600]]).where(FRAME.index < 30)
    run = train(FRAME.assign(label=labels), checked=None, judge=X[:600])
    suspects = run.suspects.set_index("row").sort_index()
    assert np.mean(suspects.suggested_label == NAMES[TRUTH[:600]]) > 0.95
    assert run.result["judge_agreement"] > 0.9 and run.result["test_accuracy"] > 0.95


def test_fair_checks_calibrate_to_true_labels_and_suspects_do_not():
    run = train(clip="cl", tau=2)
    assert (run.result["calibrated_to"], run.result["calibration_examples"]) == ("true labels", 28)
    assert train(calibrate=False).result["calibrated_to"] is None
    suspects = train(checked=None, judge=X[:600]).suspects.row[:150]
    checked = dict(zip(suspects, NAMES[TRUTH[suspects]], strict=True))
    assert train(checked=checked).result["calibrated_to"] is None
    for flags in ({"clip": "cl", "tau": 2}, {"calibrate": True}):
        assert train(checked=checked, **flags).result["calibrated_to"] == "given labels"


def test_the_group_of_a_calibrating_row_is_held_out_with_it():
    visits = pd.DataFrame(np.repeat(X, 2, 0) + 0.5 * _RANDOM.randn(1800, 3)).add_prefix("x")
    visits = visits.assign(label=NAMES[GIVEN.repeat(2)], patient=np.arange(1800) // 2)
    checked = {2 * row: label for row, label in CHECKS.items()}
    ready = prepare(visits, checked=checked, group="patient", model="linear")
    data = teaching.with_targets(ready, ready.job, None)[1].data
    assert len(data.calibration) == 28 and set(data.calibration.rows) <= set(checked)
    assert_array_equal(data.calibration.labels, TRUTH[data.calibration.rows // 2])
    assert set(data.held_out) == {*data.calibration.rows, *(data.calibration.rows + 1)}


def test_checks_of_blank_rows_count_even_if_other_blank_rows_do_not():
    blank = FRAME.assign(label=FRAME.label.where(FRAME.index >= 200))
    assert prepare(blank, unlabelled=False).train.rows.tolist() == [*range(200, 600), *range(120)]


def test_a_class_that_only_the_test_file_has_is_never_drawn_as_noise():
    tests = TEST, TEST.assign(label=TEST.label.where(TEST.index > 602, "fox"))
    usual, odd = (prepare(test_data=test, checked=None, noise_rate=0.3) for test in tests)
    assert odd.dataset.classes[-1] == "fox"
    assert_array_equal(odd.train.labels, usual.train.labels)


def test_the_validation_split_is_checked_rows_that_nothing_else_sees():
    visits = FRAME.assign(patient=FRAME.index % 300)
    ready = prepare(visits, validation_fraction=0.25, group="patient")
    assert len(ready.validation) == 30 and ready.validation.rows.max() < 120
    assert_array_equal(ready.validation.labels, TRUTH[ready.validation.rows])
    assert len(ready.train) == 540 and np.sum(ready.judged.checked >= 0) == 90
    assert not set(ready.validation.rows % 300) & set(ready.train.rows % 300)
    result = train(validation_fraction=0.25).result
    assert result["calibrated_to"] == "true labels" and result["selected_test_accuracy"] > 0.9


def test_checks_change_no_test_row_and_unchecked_test_labels_are_warned_of():
    with_checks, without = (prepare(test_data=None, checked=c).test for c in (CHECKS, None))
    assert_array_equal([with_checks.rows, with_checks.labels], [without.rows, without.labels])
    assert "a better model may score lower" in train(test_data=None).result["warnings"][-1]


def test_checks_follow_positive_and_drop_rows():
    ready = prepare(positive="wolf", negative="dog", checked=CHECKS | {4: "cat", 7: "<drop>"})
    assert not {4, 7} & set(ready.train.rows)
    checked = ready.train.rows < 120
    assert_array_equal(ready.judged.checked[checked], TRUTH[ready.train.rows[checked]] == 2)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.assign(truth=NAMES[TRUTH[:600]]).to_csv("data.csv", index=False)
    pd.Series(CHECKS, name="label").to_csv("checks.csv", index_label="row")
    return tmp_path


@pytest.mark.slow
def test_a_fit_workdir_gives_its_decisions_even_after_a_sort(files, command):
    command(
        "fit", dataset="data.csv", ignore="truth", decisions="checks.csv", epochs=1, workdir="fit"
    )
    pd.read_csv("data.csv")[::-1].to_csv("sorted.csv", index=False)
    for checked in ("fit", "fit/all_decisions.csv"):
        ready = prepare("sorted.csv", checked=checked, clean_label="truth")
        assert_array_equal(ready.judged.checked[::-1], np.append(TRUTH[:120], [-1] * 480))
    assert_array_equal(
        prepare("data.csv", checked="fit", noise_rate=0.3, ignore="truth").judged.checked[:120],
        TRUTH[:120],
    )


def test_finished_folds_are_kept_and_other_checks_are_another_run(files, monkeypatch):
    flags = {"ignore": "truth", "checked": "checks.csv", "model": "mlp", "hidden": 8}
    whole, real, trained = train("data.csv", **flags), folds._held_out_logits, []

    def failing_once(*arguments):
        trained.append(arguments[-1])
        if len(trained) == 3:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(folds, "_held_out_logits", failing_once)
    with pytest.raises(KeyboardInterrupt):
        train("data.csv", workdir="run", **flags)
    resumed = train("data.csv", workdir="run", **flags)
    assert [title[5] for title in trained] == list("1233")
    assert_array_equal(resumed.predict_proba(TEST), whole.predict_proba(TEST))
    assert not list((files / "run").rglob("fold*"))
    (files / "checks.csv").write_text("row,label\n0,cat\n")
    with pytest.raises(InputError, match=r"checks\.csv have changed"):
        train("data.csv", workdir="run", **flags)


def test_a_sweep_compares_checks_with_none_and_says_so(files, caplog):
    (files / "checks.csv").chmod(0o600)
    flags = {"test_data": TEST, "ignore": "truth", "workdir": "sweep"} | QUICK
    plain, taught = rc.sweep("data.csv", checked="none,checks.csv", **flags)
    assert "only by number" in taught.result["warnings"][0]
    assert plain.config["checked"] is None and plain.suspects is None
    assert "given true labels, through --checked" in caplog.text
    assert not (taught.workdir / "suspects.csv").stat().st_mode & 0o077


@pytest.mark.parametrize(
    "lines, flags, message",
    [
        ("600,cat", {}, "line 2: `row` must be a whole number from 0 to 599"),
        ("3,cat\n3,dog", {}, "line 3: .* has two different decisions"),
        ("3,wolff", {}, "'wolff' is none of the classes .*wolf"),
        ("3,", {}, "decides no row"),
        ("3,cat", {"validation_fraction": 0.2}, "too few to divide"),
        ("3,<drop>", {}, "gives a class to none of the rows"),
        ("3,cat", {"checked": "absent.csv"}, "no such file or folder"),
        ("3,cat", {"checked": "."}, "holds no finished fit"),
        ("3,cat", {"checked": {600: "cat"}}, "names row 600"),
        ("3,cat", {"checked": {3: "bird"}}, "row 3: 'bird' is none of the classes"),
        ("3,cat", {"intact_only": True, "noise_rate": 0.1}, "can add nothing"),
    ],
)
def test_bad_checks_get_one_message(files, lines, flags, message):
    (files / "checks.csv").write_text(f"row,label\n{lines}\n")
    with pytest.raises(InputError, match=message):
        prepare(**{"checked": "checks.csv"} | flags)
