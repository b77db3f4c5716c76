import csv
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn.metrics import average_precision_score, balanced_accuracy_score
from sklearn.utils.estimator_checks import check_estimator

import robust_clip as rc
from robust_clip._src.errors import InputError, Stopped
from robust_clip.cli.main import dispatch
from robust_clip.data.dataset import Split
from robust_clip.data.features.preprocessing import Preprocessing, find_quartiles, with_quartiles
from robust_clip.estimator import RobustClassifier
from robust_clip.fit import candidates
from robust_clip.fit.cross_validation import CrossValidation, Material

NAMES = np.array(["<b>ant</b>", "=bee", "cow"])
TRUTH = np.arange(300) % 3
GIVEN = rc.noise.symmetric(TRUTH, 3, 0.25, 0)
RANDOM = np.random.RandomState(0)
FRAME = pd.DataFrame(
    {
        "ticket": [f"=T{i}" for i in range(300)],
        "a": 6.0 * TRUTH + RANDOM.randn(300),
        "b": RANDOM.randn(300),
        "colour": RANDOM.choice(["red", "blue"], 300),
    }
)


def rows_of(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit")
    labels = [*NAMES[GIVEN][:298], "", "lone"]
    FRAME.assign(kind=labels).to_csv(folder / "train.csv", index=False)
    dispatch(["fit", f"--dataset={folder}/train.csv", "--label=kind", f"--workdir={folder}"])
    return folder


def test_fit_ranks_every_row_and_finds_the_wrong_labels(fitted):
    rows, wrong = rows_of(fitted / "suspects.csv"), TRUTH != GIVEN
    scores = [float(row["score"]) for row in rows]
    assert scores == sorted(scores, reverse=True)
    rows.sort(key=lambda row: int(row["row"]))
    assert [row["ticket"] for row in rows] == [f"'=T{i}" for i in range(300)]
    assert [row["note"] for row in rows[298:]] == ["no label", "class too small to judge"]
    assert average_precision_score(wrong[:298], [float(row["score"]) for row in rows[:298]]) > 0.97
    assert (
        np.mean([row["flagged"] == str(w).lower() for row, w in zip(rows, wrong, strict=True)])
        > 0.97
    )
    assert np.mean([row["suggested_label"].lstrip("'") for row in rows] == NAMES[TRUTH]) > 0.97
    result = json.loads((fitted / "result.json").read_text())
    assert abs(result["estimated_noise_rate"] - wrong.mean()) < 0.03
    page = (fitted / "report.html").read_text()
    assert "&lt;b&gt;ant" in page and "<b>ant" not in page and "Left out as ids" in page


def test_predict_finds_columns_by_name_and_replaces_only_predictions(fitted, command, tmp_path):
    new, output = tmp_path / "new.csv", tmp_path / "out.csv"
    new.write_text("Colour;extra;b;a\ngreen;x;0,5;12,1\nred;y;;0,2\n")
    for _ in range(2):
        assert "'green'" in command("predict", workdir=fitted, dataset=new, output=output)
    rows = rows_of(output)
    assert list(rows[0]) == ["prediction", "p_<b>ant</b>", "p_=bee", "p_cow", "p_lone"]
    assert [row.pop("prediction") for row in rows] == ["cow", "<b>ant</b>"]
    assert_allclose([sum(map(float, row.values())) for row in rows], 1)
    with pytest.raises(InputError, match="does not hold predictions"):
        command("predict", workdir=fitted, dataset=new, output=new)


@pytest.mark.slow
def test_a_stopped_fit_keeps_its_finished_candidates(fitted, command, tmp_path, monkeypatch):
    real, trained = candidates.train, []

    def train(jobs, candidate):
        if candidate == candidates.TIGHT[0].name and "stop" not in trained:
            raise Stopped("", 15)
        trained.append(candidate)
        return real(jobs, candidate)

    monkeypatch.setattr(candidates, "train", train)
    flags = {"dataset": fitted / "train.csv", "label": "kind", "workdir": tmp_path}
    with pytest.raises(Stopped):
        command("fit", **flags)
    trained[:] = ["stop"]
    command("fit", **flags)
    assert {c.name for c in candidates.TIGHT} < set(trained)
    assert candidates.LOOSE[0].name not in trained
    assert (tmp_path / "suspects.csv").read_text() == (fitted / "suspects.csv").read_text()


@pytest.mark.parametrize("objective", ["accuracy", "auc"])
def test_predict_on_a_train_workdir_repeats_its_test_accuracy(command, blobs, tmp_path, objective):
    flags = {"model": "linear", "objective": objective, "epochs": 3, "noise_rate": 0.3}
    command("train", dataset=blobs(2), workdir=tmp_path, **flags)
    command("predict", dataset=blobs(2), workdir=tmp_path, output=tmp_path / "out.csv")
    predicted = [int(row["prediction"]) for row in rows_of(tmp_path / "out.csv")]
    result = json.loads((tmp_path / "result.json").read_text())
    assert np.mean(predicted == np.arange(45) % 2) == result["test_accuracy"]


def test_duplicates_share_a_fold_and_every_fold_has_every_class():
    random = np.random.RandomState(1)
    x = np.tile(random.randn(30, 2), (3, 1))
    folds = CrossValidation(Material(Split.whole(x, TRUTH[:90]), 3)).folds.of_row
    assert_array_equal(folds.reshape(3, 30), np.tile(folds[:30], (3, 1)))
    assert all(np.bincount(TRUTH[:90][folds == fold]).tolist() == [6, 6, 6] for fold in range(5))


def test_only_heavy_tails_are_ranked():
    random = np.random.RandomState(1)
    x = np.stack([random.randn(1000), np.exp(3 * random.randn(1000))], 1)
    split = Split.whole(x, np.zeros(1000))
    stored = json.loads(json.dumps(Preprocessing.fit(split).to_json()))
    scaled = Preprocessing.from_json(stored).apply(split)[0].store
    assert_allclose(scaled[:, 0], (x[:, 0] - x[:, 0].mean()) / x[:, 0].std(), atol=1e-5)
    assert np.abs(scaled[:, 1]).max() < 2 and (np.diff(scaled[x[:, 1].argsort(), 1]) >= 0).all()


def test_only_continuous_features_are_cut_at_their_quartiles():
    random = np.random.RandomState(1)
    x = np.stack([np.arange(101) % 2, np.arange(101)], 1).astype(np.float32)
    wide = with_quartiles(x, find_quartiles(x))
    held = np.stack([np.clip(x[:, 1], low, low + 25) for low in (0, 25, 50, 75)], 1)
    assert_allclose(wide, np.hstack([x, (held - held.mean(0)) / held.std(0)]), atol=1e-5)
    assert find_quartiles(random.randn(50, 384)) == []


@pytest.mark.slow
def test_networks_that_trees_leave_far_behind_are_not_followed_up():
    x = np.random.RandomState(0).randn(4000, 30)
    y = np.searchsorted([-1, -0.6, -0.2, 0.2, 0.6, 1], x[:, 0]) % 2
    trials = CrossValidation(Material(Split.whole(x, y), 2), epochs=3).run()
    tried = [trial.candidate for trial in trials]
    assert [c for c in tried if isinstance(c, candidates.Candidate)] == list(candidates.FIRST)
    assert "boosted trees" in [candidate.name for candidate in tried]


@pytest.mark.slow
@pytest.mark.parametrize("side", ["loose", "tight"])
def test_the_second_round_goes_where_the_danger_is(side):
    random = np.random.RandomState(0)
    x = random.uniform(-1, 1, (1000, 2 if side == "loose" else 60))
    checkers = (np.floor(2 * x[:, :2]).sum(1) % 2).astype(int)
    y = checkers if side == "loose" else rc.noise.symmetric((x[:, 0] > 0).astype(int), 2, 0.3, 0)
    tried = [trial.candidate for trial in CrossValidation(Material(Split.whole(x, y), 2)).run()]
    assert tuple(tried[4:-4]) == (
        candidates.MORE_LOOSE if side == "loose" else candidates.MORE_TIGHT
    )


@pytest.mark.slow
def test_the_estimator_takes_a_data_frame_and_pickles():
    model = pickle.loads(pickle.dumps(RobustClassifier().fit(FRAME, pd.Series(NAMES[GIVEN]))))
    assert np.mean(model.predict(FRAME[["colour", "b", "a"]]) == NAMES[TRUTH]) > 0.97
    assert np.mean(model.suggested_labels_ == NAMES[TRUTH]) > 0.97
    assert "'ticket'" in " ".join(model.notes_)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["ber", "auc"])
def test_balanced_objectives_find_a_rare_class(objective):
    random = np.random.RandomState(1)
    y = (random.rand(4600) < 0.1).astype(int)
    x = random.randn(4600, 2) + 1.2 * y[:, None]
    model = RobustClassifier(objective=objective).fit(x[:600], y[:600])
    # The best possible is 0.80, and the most accurate classifier has 0.67.
    assert balanced_accuracy_score(y[600:], model.predict(x[600:])) > 0.76


@pytest.mark.slow
def test_a_folder_of_images_from_fit_to_predict(command, blobs, tmp_path):
    with np.load(blobs(2, (16, 16, 3), 40)) as arrays:
        for i, (pixels, label) in enumerate(zip(arrays["x_train"], arrays["y_train"], strict=True)):
            folder = tmp_path / "images" / "ab"[1 - label if i == 7 else label]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{i}.png")
    command("fit", dataset=tmp_path / "images", workdir=tmp_path, epochs=30)
    assert rows_of(tmp_path / "suspects.csv")[0]["file"] == "a/7.png"
    assert "data:image/webp" in (tmp_path / "report.html").read_text()
    command("predict", dataset=tmp_path / "images/b", workdir=tmp_path, output=tmp_path / "out.csv")
    assert {row["prediction"] for row in rows_of(tmp_path / "out.csv")} == {"b"}


@pytest.mark.slow
def test_scikit_learn_accepts_the_estimator():
    results = check_estimator(RobustClassifier(epochs=20), on_fail=None)
    assert not {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert sum(result["status"] == "passed" for result in results) > 40
