"""Weights, votes and soft labels, from the data to the run."""

import os

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import robust_clip as rc
from robust_clip._src.errors import InputError
from robust_clip.data import sources
from robust_clip.experiment.settings import Settings
from robust_clip.experiment.task import prepare

QUICK = {"model": "linear", "epochs": 3, "learning_rate": 0.1, "quiet": True}
RANDOM = np.random.RandomState(0)
Y = np.arange(60) % 3
X = 2 * np.eye(3)[Y] + RANDOM.standard_normal((60, 3))
SHARES = 0.5 * np.eye(3)[Y] + 0.5 * RANDOM.dirichlet(np.ones(3), 60)
TABLE = pd.DataFrame(X, columns=["u", "v", "z"])
TEST = (TABLE + 0.1).assign(label=Y)
VOTES = {
    name: np.where(RANDOM.rand(60) < rate, RANDOM.randint(3, size=60), Y)
    for name, rate in {"a": 0.3, "b": 0.4, "c": 0.6}.items()
}


def task(**flags):
    return prepare(Settings.of(**flags))


def loss(dataset, **flags):
    return rc.train(dataset, test_data=TEST, **QUICK, **flags).result["test_log_loss"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class TestWeights:
    def test_weight_0_is_the_same_as_no_label(self):
        kept = np.arange(60) % 4 > 0
        weighted = loss(TABLE.assign(label=Y, w=7 * kept), weight="w")
        assert weighted == pytest.approx(loss(TABLE.assign(label=np.where(kept, Y, np.nan))))

    def test_weight_2_is_the_same_as_the_row_twice(self):
        table, times = TABLE.assign(label=Y), 1 + (np.arange(60) < 20)
        weighted = loss(table.assign(w=times), weight="w", scale="none")
        assert weighted == pytest.approx(loss(table.loc[table.index.repeat(times)], scale="none"))

    def test_other_weights_are_other_data(self):
        first, second = (task(dataset=TABLE.assign(label=Y, w=Y + n), weight="w") for n in (1, 2))
        assert first.fingerprint != second.fingerprint and first.train.example_shape == (3,)

    @pytest.mark.parametrize("bad", [-1, np.nan, np.inf])
    def test_a_bad_weight_is_named(self, bad):
        with pytest.raises(InputError, match=r"--weight=w.* row 5"):
            task(dataset=TABLE.assign(label=Y, w=np.where(TABLE.index == 5, bad, 1)), weight="w")


class TestVotes:
    def test_every_form_gives_the_consensus(self):
        long = pd.DataFrame(VOTES).rename_axis("item").reset_index()
        long = long.melt("item", var_name="annotator", value_name="label")
        long.to_csv("votes.csv", index=False)
        TABLE.to_csv("items.csv", index=False)
        os.chmod("votes.csv", 0o600)
        expected = rc.audit.combine_votes(long.item, long.annotator, long.label)
        for flags in (
            {"dataset": TABLE.assign(**VOTES), "label": "a:b:c"},
            {"dataset": {"x": X, **VOTES}, "label": ("a", "b", "c")},
            {"dataset": "items.csv", "votes": "votes.csv"},
        ):
            found = task(**flags)
            rows = found.train.rows
            assert_array_equal(found.train.labels, expected.labels[rows])
            assert_allclose(found.job.data.soft_labels, expected.probabilities[rows], atol=1e-6)
        assert any(barrier.folder is None for barrier in found.access.barriers)

    def test_true_labels_score_the_consensus(self):
        table = TABLE.assign(**VOTES, truth=Y)
        found = task(dataset=table, label="a:b:c", clean_label="truth", test_data=TEST)
        assert_array_equal(found.corrupted, found.soft_labels.argmax(1) != Y)
        assert found.corrupted.any() and found.train.example_shape == (3,)


class TestSoftLabels:
    @pytest.mark.parametrize("form", ["array", "series", "csv", "numpy.csv", "jsonl", "parquet"])
    def test_every_form_is_read(self, form):
        table, source = TABLE.assign(label=SHARES.round(2).tolist()), f"data.{form}"
        if form in ("array", "series"):
            source = X, SHARES if form == "array" else table.label
        elif form == "jsonl":
            table.to_json(source, orient="records", lines=True)
        elif form == "parquet":
            table.to_parquet(source)
        else:
            table.assign(label=list(SHARES) if "numpy" in form else table.label).to_csv(source)
        found = sources.read(source)
        assert found.classes == ("0", "1", "2") and "soft labels" in str(found.notes)
        assert_array_equal(found.train.labels, Y)
        assert_allclose(found.soft_labels, SHARES, atol=0.015)
        assert_allclose(found.soft_labels.sum(1), 1, rtol=1e-6)

    def test_one_hot_shares_learn_as_hard_labels_do(self):
        nearly = (1 - 3e-7) * np.eye(3)[Y] + 1e-7
        soft, hard = TABLE.assign(label=nearly.tolist()), TABLE.assign(label=Y)
        assert task(dataset=soft).soft_labels is not None
        assert loss(soft) == pytest.approx(loss(hard), rel=1e-4)

    def test_a_model_learns_the_shares(self):
        shares = np.array([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]])
        data = np.eye(2)[Y % 2], shares[Y % 2]
        run = rc.train(data, test_data=data, **QUICK | {"epochs": 150})
        assert_allclose(run.predict_proba(np.eye(2)), shares, atol=0.01)

    @pytest.mark.parametrize("flags", [{"method": "elr"}, {"objective": "ber"}])
    def test_what_cannot_take_them_says_so(self, flags):
        found = task(dataset=(X, SHARES), **flags)
        assert found.job.data.soft_labels is None and "takes no soft labels" in str(found.notes)

    def test_simulated_noise_is_refused(self):
        with pytest.raises(InputError, match="--noise_rate replaces hard labels"):
            task(dataset=(X, SHARES), noise_rate=0.2)

    def test_positive_adds_shares_up(self):
        shares = np.resize([[0.4, 0.3, 0.3], [0.8, 0.1, 0.1], [0, 0.5, 0.5]], (60, 3))
        found = task(dataset=(X, shares), positive="0")
        assert_allclose(found.soft_labels[:, 1], shares[found.train.rows, 0], atol=1e-6)
        assert_array_equal(found.train.labels, found.train.rows % 3 == 1)

    @pytest.mark.parametrize("form", ["csv", "jsonl"])
    @pytest.mark.parametrize(
        ("cell", "message"),
        [
            ([0.5, 0.2, 0.2], "sums to 0.9"),
            ([1.2, -0.2, 0], "negative"),
            ([0.5, np.nan, 0.5], "missing"),
            ([0.5, 0.5], "list of 3 numbers"),
        ],
    )
    def test_a_bad_row_is_named(self, form, cell, message):
        cells = SHARES.tolist()
        table = TABLE.assign(label=[*cells[:4], cell, *cells[5:]])
        table.to_csv("data.csv", index=False)
        table.to_json("data.jsonl", orient="records", lines=True)
        with pytest.raises(InputError, match=f"row 4 .*{message}"):
            sources.read(f"data.{form}")

    def test_a_blank_is_no_label_and_whole_numbers_are_classes(self):
        cells = [None, *SHARES.tolist()[1:]]
        TABLE.assign(label=cells).to_csv("data.csv")
        for source in ("data.csv", TABLE.assign(label=cells)):
            assert sources.read(source).unlabelled.tolist() == [0]
        assert sources.read((X, ["[1, 2]", "[3, 4]"] * 30)).classes == ("[1, 2]", "[3, 4]")
