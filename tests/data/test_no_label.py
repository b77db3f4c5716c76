"""Labels that are not classes: -1, several joined into one, and a tool's nested export."""

import numpy as np
import pandas as pd
import pytest

from robust_clip._src.errors import InputError
from robust_clip.data import sources, votes
from robust_clip.data.reading import Reading

X = np.arange(12.0)[:, None]


def warnings(dataset):
    return " ".join(note for note in map(str, dataset.notes) if note.startswith("Warning"))


def test_minus_one_is_a_class_with_a_warning_until_it_is_declared(tmp_path):
    labels = np.resize([-1, 0, 1], 12)
    assert "--no_label=-1" in warnings(sources.read((X, labels)))
    assert not warnings(sources.read((X, np.resize([-1, 1], 12))))
    declared = sources.read((X, labels, X, np.full(12, -1)), reading=Reading(no_label="-1"))
    assert declared.classes == ("0", "1") and declared.test is None and not warnings(declared)
    assert declared.train.labels.tolist() == labels[declared.train.rows].tolist() == [0, 1] * 4

    pd.DataFrame({"x": X[:, 0], "a": labels, "b": labels[::-1]}).to_csv(tmp_path / "t.csv")
    dataset, cast = votes.read(str(tmp_path / "t.csv"), None, "a:b", None, Reading(no_label="-1"))
    assert dataset.classes == ("0", "1") and len(cast.labels) == 16


def test_hidden_test_labels_are_not_tested_on():
    dataset = sources.read((X, np.arange(12) % 3, X, np.full(12, -1)))
    assert dataset.test is None and dataset.classes == ("0", "1", "2")


def test_joined_and_nested_labels_are_named():
    assert "'a#b', 'b#a' join several classes" in warnings(
        sources.read((X, ["a#b", "b#a", "c"] * 4))
    )
    for ordinary in (["C#", "C", "F#"], ["1,5", "1", "5"], ["crane, bird", "crane", "owl"]):
        assert not warnings(sources.read((X, ordinary * 4)))
    nested = [f'[{{"id": {row}, "choices": ["cat"]}}]' for row in range(12)]
    with pytest.raises(InputError, match="nested JSON"):
        sources.read((X, nested))
