"""A column that was made from the labels is neither a feature nor a group."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from robust_clip.data import sources
from robust_clip.data.features import pipeline
from robust_clip.data.reading import Reading
from robust_clip.experiment import task
from robust_clip.experiment.loading import Begun
from robust_clip.experiment.settings import Settings

RANDOM = np.random.default_rng(0)
TRUTH = np.repeat(np.arange(25), 20)
GIVEN = np.where(RANDOM.random(500) < 0.1, RANDOM.integers(25, size=500), TRUTH)
FRAME = pd.DataFrame({"x": RANDOM.normal(size=500), "z": RANDOM.normal(size=500), "label": TRUTH})
NEARLY = FRAME.assign(species_id=TRUTH + 100, label=GIVEN)


def used(dataset):
    return [column.name for column in dataset.featuriser.columns]


def for_fit(frame, begun=None, **flags):
    return pipeline.featurise(sources.read(frame), Reading(**flags), begun, audit=True)


@pytest.mark.parametrize(
    ("frame", "flags", "said"),
    [
        (FRAME.assign(name=[f"c{i}" for i in TRUTH]), {}, "'name' is a copy of the label"),
        (FRAME.assign(record=7 + 2 * np.arange(500)), {}, "'record' is the row order"),
        (FRAME.assign(species_id=TRUTH + 100), {}, "'species_id' is a copy of the label"),
        (NEARLY, {}, "'species_id' is an id of the class"),
        (FRAME.assign(label=GIVEN, true=TRUTH, code=-GIVEN), {"clean_label": "true"}, "'code' is"),
    ],
    ids=["copy", "order", "exact id", "id of the true class", "copy of the noisy label"],
)
def test_train_leaves_it_out_and_tests_on_every_class(frame, flags, said):
    ready = task.prepare(Settings.of(dataset=frame, **flags))
    assert used(ready.dataset) == ["x", "z"] and f"Warning: Column {said}" in " ".join(
        map(str, ready.notes)
    )
    assert len(set(ready.test.labels)) == 25 and ready.settings.reading.group == "none"


def test_train_names_a_column_that_it_keeps_though_it_gives_nearly_every_label():
    edited = FRAME.assign(code=np.where(np.arange(500) == 0, 1, TRUTH))
    ready = task.prepare(Settings.of(dataset=edited))
    assert used(ready.dataset) == ["x", "z", "code"]
    assert "Warning: Column 'code' alone gives nearly every label" in " ".join(
        map(str, ready.notes)
    )
    assert "Warning" not in " ".join(
        map(str, task.prepare(Settings.of(dataset=edited, ignore="code")).notes)
    )


@pytest.mark.parametrize("flags", [{}, {"ignore": "species_id"}, {"id": "species_id"}])
def test_fit_does_not_hold_out_whole_classes(flags):
    dataset = for_fit(NEARLY, **flags)
    assert used(dataset) == ["x", "z"] and not dataset.groups


def test_fewer_groups_than_classes_are_groups_if_they_do_not_follow_the_classes():
    assert_array_equal(
        for_fit(FRAME.assign(user=np.arange(500) % 20)).groups, [np.arange(500) % 20]
    )


def test_a_stored_run_keeps_its_columns_and_a_stored_fit_its_folds():
    frame = FRAME.assign(record=7 + 2 * np.arange(500))
    shuffled = task.prepare(Settings.of(dataset=frame.sample(frac=1, random_state=0)))
    begun = Begun(shuffled.describe(), same_judge=True)
    resumed = task.prepare(Settings.of(dataset=frame), begun=begun)
    assert used(resumed.dataset) == ["x", "z", "record"] and "left out" not in str(resumed.notes)

    format_3 = dataclasses.replace(for_fit(NEARLY).featuriser, groups=None)
    assert_array_equal(for_fit(NEARLY, format_3).groups, [TRUTH])
