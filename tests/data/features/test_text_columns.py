"""Which columns are read as text, and how two of them are kept apart."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import robust_clip as rc
from robust_clip._src.errors import InputError
from robust_clip._src.notes import cautions
from robust_clip.data import sources
from robust_clip.data.features import pipeline
from robust_clip.data.reading import Reading
from tests import tiny_models as tiny

BERT, ROWS = str(tiny.FOLDER / "bert"), 40
RANDOM = np.random.RandomState(0)
LABELS = np.resize(["no", "yes"], ROWS)


def prose():
    return [" ".join(RANDOM.choice(["the", "a", "of", "is", "bank"], 6)) for _ in range(ROWS)]


FRAME = pd.DataFrame(
    {
        "aspect": np.resize(["goal", "tax", "match", "stock"], ROWS),
        "passage": prose(),
        "answer": prose(),
        "comment": prose(),
        "label_text": np.resize(["negative", "positive"], ROWS),
        "annotator": RANDOM.choice(["no", "yes"], ROWS),
        "code": [f"x{row}y" for row in range(ROWS)],
        "day": pd.date_range("2020-01-01", periods=ROWS).astype(str),
        "length": RANDOM.rand(ROWS),
    }
)


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def featurise(columns, pretrained=None, **reading):
    raw = sources.read((FRAME[columns.split()], LABELS), None, None, None, Reading(**reading))
    return pipeline.featurise(raw, Reading(**reading), pretrained=pretrained)


@pytest.mark.parametrize(
    "columns, text, read, pair",
    [
        ("answer passage length", (), "answer passage", True),
        ("aspect passage", (), "aspect passage", True),
        ("aspect passage answer", (), "passage answer", True),
        ("passage label_text annotator code day length", (), "passage", False),
        ("passage answer comment", (), "passage answer comment", False),
        ("aspect passage answer", "answer:aspect", "answer aspect", True),
        ("aspect passage", ("passage",), "passage", False),
    ],
)
def test_a_fine_tuned_model_reads_two_columns_as_a_pair(columns, text, read, pair):
    found = featurise(columns, BERT, text=text)
    featuriser = pipeline.restore(found.featuriser.to_json(), found.featuriser.shape)
    assert (featuriser.names("text"), featuriser.pair) == (read.split(), pair)
    separators = (found.train.store[np.arange(ROWS)] == 2).sum(1)
    assert (separators == 1 + pair).all()
    assert any("are joined" in str(note) for note in found.notes) == (len(read.split()) > 2)


@pytest.mark.parametrize("wrong", [0.1, 0.35])
def test_the_true_class_in_other_words_is_no_second_text(wrong):
    random = np.random.RandomState(0)
    truth = random.randint(2, size=400)
    labels = truth ^ (random.rand(400) < wrong)
    frame = pd.DataFrame({"passage": [f"the bank is a {row} of" for row in range(400)]})

    def found(**column):
        raw = sources.read((frame.assign(**column), labels))
        return pipeline.featurise(raw, pretrained=BERT)

    assert found(mood=np.array(["sad", "glad"])[truth]).featuriser.names("text") == ["passage"]
    assert found(aspect=random.choice(["tax", "goal"], 400)).featuriser.pair
    finer = np.array(["sad", "glad", "grim", "merry"])[labels + 2 * (np.arange(400) % 2)]
    assert not found(label_names=finer).featuriser.pair
    assert "'answer' alone gives most labels" in str(cautions(found(answer=finer).notes))


@pytest.mark.parametrize(
    "reading, message",
    [
        ({"text": "passage:absent"}, "no column 'absent'"),
        ({"text": "passage:passage"}, "names a column twice"),
        ({"text": "passage", "ignore": "passage"}, "both --text and --ignore"),
    ],
)
def test_a_mistake_in_text_is_named(reading, message):
    with pytest.raises(InputError, match=message):
        featurise("passage answer", BERT, **reading)


def test_a_frozen_encoder_gives_each_column_a_vector_and_then_their_difference():
    def features(text):
        found = featurise("aspect passage answer", encoder=BERT, text=text, ignore="answer")
        return found.train.store[np.arange(ROWS)]

    u, v = (features(name)[:, -16:] for name in ("passage", "aspect"))
    assert_allclose(features("passage:aspect"), np.concatenate([u, v, abs(u - v)], 1), atol=1e-5)


def test_named_text_needs_no_encoder_and_is_the_only_text():
    found = featurise("aspect passage length", text="aspect")
    assert found.featuriser.names("text") == ["aspect"] and found.featuriser.ngrams
    assert "Left out as text that --text does not name: 'passage'." in found.notes


@pytest.mark.slow
def test_fit_and_the_estimator_take_text(command, tmp_path):
    table = FRAME[["aspect", "passage"]]
    table.assign(label=LABELS).to_csv(data := tmp_path / "data.csv", index=False)
    flags = {"text": "passage:aspect", "encoder": BERT, "epochs": 1}
    said = command("fit", dataset=data, workdir=tmp_path / "fit", **flags)
    assert "Free text: 'passage', 'aspect'" in said
    command("predict", dataset=data, workdir=tmp_path / "fit", output=tmp_path / "out.csv")
    model = rc.RobustClassifier(text=["aspect"], encoder="none", epochs=1).fit(table, LABELS)
    assert (model.predict(table.assign(aspect=table.aspect + " a")) == LABELS).all()
