"""A change reaches the row that it was made for, or no row."""

import collections
import dataclasses

import numpy as np
import pandas as pd
import pytest

from robust_clip._src.errors import InputError
from robust_clip.data.tables import frames, table_files
from robust_clip.fit import decisions, identity
from robust_clip.fit.decisions import Decision
from robust_clip.fit.identity import RowIndex

CLASSES = ("no", "yes")


def index_of(frame, id_column=None, **options):
    cells = frame.drop(columns=["label", "tag"], errors="ignore")
    return RowIndex(frames.from_frame("t", cells), frame.label.tolist(), id_column, **options)


def flip(index, row):
    given = index.labels[row]
    new = CLASSES[given == "no"]
    return Decision(row, new, given, index.items[row], index.fingerprints[row])


def placed(decision, index):
    return decisions.place([[decision]], index, CLASSES, "")[0].row


@pytest.mark.parametrize("ids", ["none", "names", "numbers", "renumbered", "repeated"])
@pytest.mark.parametrize("values", [3, 10**6], ids=["twins", "distinct"])
def test_no_change_lands_on_another_row_after_any_permutation_insertion_or_deletion(ids, values):
    random, outcomes = np.random.default_rng(0), collections.Counter()

    def with_ids(frame):
        made = {
            "names": "T" + frame.tag.astype(str),
            "numbers": frame.tag,
            "renumbered": np.arange(len(frame)),
            "repeated": "T" + (frame.tag // 2).astype(str),
        }
        return frame if ids == "none" else frame.assign(id=made[ids])

    for _ in range(25):
        # `tag` says which row is which, and is hidden from the index.
        pool = pd.DataFrame(random.integers(values, size=(30, 2)), columns=["a", "b"])
        pool = pool.assign(label=random.choice(CLASSES, 30), tag=np.arange(30))
        kept = random.permutation(24)[random.choice([0, 0, 5]) :]
        tags = random.permutation([*kept, *range(24, 24 + random.choice([0, 0, 6]))])
        old, new = with_ids(pool[:24]), with_ids(pool.iloc[tags].reset_index(drop=True))
        before, after = index_of(old, "id"), index_of(new, "id")
        assert len(set(before.fingerprints)) == 24
        for tag in range(24):
            try:
                row = placed(flip(before, tag), after)
            except InputError:
                outcomes["refused"] += 1
                continue
            outcomes["gone" if row is None else "placed"] += 1
            if row is None:
                assert tag not in tags
            elif ids in ("names", "numbers") or values > 3:
                assert new.tag[row] == tag
            elif new.label[row] != old.label[tag]:
                # A twin has the new label already, as after `clean`, so nothing changes.
                assert new.iloc[row, :2].tolist() == old.iloc[tag, :2].tolist()
                outcomes["unchanged"] += 1
            else:  # Nothing but the tag tells it from this twin.
                assert new.iloc[row, :3].tolist() == old.iloc[tag, :3].tolist()
    assert outcomes["placed"] > 350 and outcomes["gone"] and outcomes["unchanged"] < 15
    if values > 3 and ids in ("none", "names", "numbers"):
        assert not outcomes["refused"]


def test_twins_take_one_change_each_and_are_refused_once_one_is_missing():
    frame = pd.DataFrame({"a": [1, 1, 1, 2], "label": ["no", "no", "yes", "no"]})
    before = index_of(frame)
    assert [placed(flip(before, row), index_of(frame[::-1])) for row in range(4)] == [2, 3, 1, 0]
    assert placed(flip(before, 2), index_of(frame.drop(2))) is None
    with pytest.raises(InputError, match="there were 2 and are now 1"):
        placed(flip(before, 0), index_of(frame.drop(0)))
    cleaned = frame.assign(label=["yes", "no", "yes", "no"])
    assert placed(flip(before, 0), index_of(cleaned)) == 0


def test_an_edited_row_is_followed_by_its_id_unless_that_may_be_a_row_number():
    frame = pd.DataFrame({"id": [1, 2, 3], "text": ["teh", "b", "c"], "label": "no"})
    edited = frame.replace("teh", "the")[::-1]
    decision = flip(index_of(frame, "id"), 0)
    assert placed(decision, index_of(edited, "id", declared=True)) == 2
    with pytest.raises(InputError, match="its id now belongs to other contents"):
        placed(decision, index_of(edited, "id"))


def test_added_columns_are_passed_over_and_lost_ones_are_named():
    frame = pd.DataFrame({"a": [1, 2], "b": [3, 4], "label": "no"})
    decision = flip(index_of(frame), 0)
    assert placed(decision, index_of(frame.assign(note="x", by="y").iloc[::-1, ::-1])) == 1
    with pytest.raises(InputError, match="the columns are not those that it had"):
        placed(decision, index_of(frame.drop(columns="b")))


def test_a_row_is_the_same_however_its_file_spells_it(tmp_path):
    spellings = [
        "a,b,c,d\n0.50,True,NA,0.30000000000000004\n1e3,False,x,-0.0\n",
        ";a;b;c;d\n7;0,5;TRUE;;0,3\n8;1000;FALSE; x ;0\n",
        '{"a": 0.5, "b": true, "c": null, "d": 0.3}\n{"a": 1000, "b": false, "c": "x", "d": 0}\n',
    ]
    found = []
    for text in spellings:
        (tmp_path / "t").write_text(text)
        found.append(RowIndex(table_files.open_table(tmp_path / "t", ["a"]), ["no"] * 2))
    assert found[0].fingerprints == found[1].fingerprints == found[2].fingerprints
    # Stored decisions hold these, so they must never change.
    assert found[0].fingerprints == ["a87a-d5c27500cefbb5", "a87a-f1c448bbec933d"]


def test_the_case_of_a_heading_and_the_form_of_an_accent_do_not_count():
    plain = pd.DataFrame({"a": ["K\u00f6ln"], "b": ["x"], "label": "no"})
    other = pd.DataFrame({"a": ["Ko\u0308ln"], "B": ["x"], "label": "no"})
    assert index_of(plain).fingerprints == index_of(other).fingerprints


def test_rows_that_differ_only_in_a_late_digit_or_in_which_cell_is_blank_are_no_twins():
    long = ["1234567890123456789", "1234567890123456780", "x", "", "1700000000.25", "1700000000.5"]
    frame = pd.DataFrame({"a": long, "b": ["", "", "", "x", "", ""], "label": "no"})
    assert len({text[:19] for text in index_of(frame).fingerprints}) == 6


def test_arrays_are_followed_by_their_values():
    x = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    decision = flip(RowIndex(x, ["no"] * 5), 1)
    assert placed(decision, RowIndex(x[::-1].astype(float), ["no"] * 5)) == 3
    assert placed(dataclasses.replace(decision, row=0), RowIndex(x[2:], ["no"] * 3)) is None


def test_deciding_every_twin_takes_one_look_at_each(monkeypatch):
    frame = pd.DataFrame({"a": [1] * 500, "label": ["no", "yes"] * 250})
    before, looks, real = index_of(frame), [], identity._hash_of_label
    lines = [flip(before, row) for row in range(500)]
    monkeypatch.setattr(identity, "_hash_of_label", lambda name: looks.append(name) or real(name))
    assert [d.row for d in decisions.place([lines], index_of(frame), CLASSES, "")] == [*range(500)]
    assert len(looks) < 5 * 500
