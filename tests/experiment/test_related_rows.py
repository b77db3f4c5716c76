"""Groups, copies and near-copies stay on one side of the test and validation splits."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import robust_clip as rc
from robust_clip._src.errors import InputError
from robust_clip.data import splits
from robust_clip.experiment import task
from robust_clip.experiment.settings import Settings
from tests import tiny_models

RANDOM = np.random.default_rng(0)
WHO = np.repeat(np.arange(60), 4)
LABELS = RANDOM.integers(2, size=60)[WHO]
CENTRES, NOISE = RANDOM.normal(size=(60, 8))[WHO], RANDOM.normal(size=(240, 8))
NAMES = [f"P{who}" for who in WHO]


def table(x, **more):
    return pd.DataFrame(x).add_prefix("x").assign(**more, label=LABELS)


def prepare(dataset, **flags):
    return task.prepare(Settings.of(dataset=dataset, validation_fraction=0.2, **flags))


def straddling(ready):
    """How many of the sixty groups lie in more than one split."""
    parts = (ready.train, ready.validation, ready.test)
    assert sum(map(len, parts)) == 240 and len(ready.test) == 48
    return int((np.bincount(np.concatenate([np.unique(WHO[p.rows]) for p in parts])) > 1).sum())


@pytest.mark.parametrize(
    ("dataset", "flags", "said"),
    [
        (table(NOISE, patient_id=NAMES), {}, "same 'patient_id'"),
        (table(NOISE, patient_id=NAMES), {"ignore": "patient_id"}, "same 'patient_id'"),
        (table(NOISE, patient_id=NAMES), {"id": "patient_id"}, "same 'patient_id'"),
        (table(NOISE, ward=NAMES), {"group": "ward"}, "same 'ward'"),
        (table(CENTRES), {}, "identical rows (180 repeat another)"),
        ((CENTRES * 10.0 ** np.arange(8) + 0.01 * NOISE, LABELS), {}, "near-copies (240 rows)"),
    ],
    ids=["found", "ignored", "the id", "declared", "copies", "near-copies"],
)
def test_related_rows_stay_together_and_that_is_said(dataset, flags, said):
    ready = prepare(dataset, **flags)
    assert not straddling(ready) and said in " ".join(map(str, ready.notes))
    assert ready.train.example_shape == (8,) and ready.settings.reading.group == flags.get(
        "group", "auto"
    )
    assert straddling(prepare(dataset, **flags | {"group": "none"})) > 30


def test_copies_of_a_text_stay_together_and_every_model_gets_the_same_split():
    words = [f"word{number}" for number in range(200)]
    texts = [" ".join(np.random.default_rng(who).choice(words, 30)) for who in WHO]
    frame = pd.DataFrame({"text": [f"{t} ({n % 4})" for n, t in enumerate(texts)], "label": LABELS})
    counted = prepare(frame, encoder="none")
    fine_tuned = prepare(frame, model=f"hf:{tiny_models.FOLDER / 'bert'}")
    assert not straddling(counted) and counted.test.rows.tolist() == fine_tuned.test.rows.tolist()


@pytest.mark.parametrize("flags", [{}, {"image_size": 8}], ids=["whole", "streamed"])
def test_a_photograph_that_was_saved_again_stays_with_its_original(tmp_path, flags):
    for row, who in enumerate(WHO):
        pixels = np.random.default_rng(who).integers(256, size=(4, 4, 3), dtype=np.uint8)
        (folder := tmp_path / str(who // 30)).mkdir(exist_ok=True)
        Image.fromarray(pixels).resize((24 + row % 4, 24)).save(folder / f"{row:03}.jpg")
    assert not straddling(prepare(str(tmp_path), **flags))


@pytest.mark.parametrize("x", [NOISE, NOISE[:, :3] > 0], ids=["distinct", "few values"])
def test_unrelated_rows_are_split_as_ever_even_if_they_match_by_chance(x):
    usual, row_by_row = prepare((x, LABELS)), prepare((x, LABELS), group="none")
    assert usual.test.rows.tolist() == row_by_row.test.rows.tolist()
    assert (usual.settings.to_json(), usual.fingerprint) == (
        row_by_row.settings.to_json(),
        row_by_row.fingerprint,
    )


@given(st.integers(0, 1000), st.integers(2, 6), st.floats(0.05, 0.5))
def test_no_group_is_divided_and_no_class_is_lost_to_training(seed, classes, fraction):
    random = np.random.RandomState(seed)
    groups = random.permutation(np.repeat(np.arange(80), random.geometric(0.3, 80)))
    labels = (random.geometric(0.6, 80) % classes)[groups]
    kept, held = splits.hold_out(labels, fraction, random, groups)
    assert not set(groups[kept]) & set(groups[held]) and set(labels[kept]) == set(labels)
    assert abs(len(held) - fraction * len(labels)) <= np.bincount(groups).max()


def test_copies_stay_together_if_they_are_one_hot_or_sparse():
    assert not straddling(prepare((np.eye(60)[WHO], LABELS)))


def test_of_two_columns_that_cross_the_one_that_leaks_counts_unless_the_other_is_named():
    products = [f"item {number}" for number in RANDOM.permutation(240) // 4]
    crossed = table(NOISE, product_id=products, user_id=NAMES)
    ready = prepare(crossed)
    assert not straddling(ready) and "give --group=product_id" in " ".join(map(str, ready.notes))
    ready = prepare(crossed, group="product_id")
    assert not {products[r] for r in ready.train.rows} & {products[r] for r in ready.test.rows}


@pytest.mark.parametrize("seed", range(4))
def test_a_few_large_groups_still_give_a_test_of_some_size_and_two_classes(seed):
    sites = np.minimum(np.arange(600) // 199, 3)
    assert len(splits.hold_out(sites * 0, 0.2, np.random.RandomState(seed), sites)[1]) >= 199
    sites = np.arange(600) // 100
    held = splits.hold_out(sites % 2, 0.2, np.random.RandomState(seed), sites)[1]
    assert np.bincount(sites[held] % 2).tolist() == [100, 100]


def test_groups_that_leave_nothing_to_hold_out_are_named():
    with pytest.raises(InputError, match=r"Only 0 of 240 rows.*--group=none"):
        prepare(table(NOISE, site=np.where(LABELS, "north", "south")), group="site")
    with pytest.raises(InputError, match="not a table"):
        prepare((NOISE, LABELS), group="site")


@pytest.mark.slow
def test_a_label_that_is_a_coin_toss_for_each_patient_cannot_be_predicted():
    visits = table(CENTRES + 0.1 * NOISE, patient_id=NAMES)
    runs = rc.sweep(visits, group=["auto", "none"], seed=[0, 1, 2], hidden=64, learning_rate=0.03)
    accuracy = runs.table.set_index("group").test_accuracy_mean
    assert accuracy["auto"] < 0.7 < 0.95 < accuracy["none"]
