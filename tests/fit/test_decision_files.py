"""A file of decisions changes what its author meant, however it was filled in or saved."""

import pathlib

import numpy as np
import pandas as pd
import pytest

from robust_clip._src.errors import InputError


def changes(command, text, data="data.csv", workdir="run"):
    """What `clean` says of these decisions, and the labels that it changes."""
    pathlib.Path("d.csv").write_text(text)
    pathlib.Path("out.csv").unlink(missing_ok=True)
    said = command("clean", workdir=workdir, dataset=data, decisions="d.csv", output="out.csv")
    old, new = (pd.read_csv(f, dtype=str, keep_default_na=False).label for f in (data, "out.csv"))
    return said, new[new != old].to_dict()


def test_a_blank_decides_nothing_and_is_counted(tickets, command):
    suspects = pd.read_csv("run/suspects.csv")
    filled = suspects.assign(label=suspects.suggested_label.where(suspects.index < 10, ""))
    said, changed = changes(command, filled.to_csv(index=False))
    assert changed == dict(zip(filled.row[:10], filled.label[:10], strict=True))
    assert "decide nothing: 290" in said and "<drop>" in said


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("row,label,given_label", {0: ""}),
        ("row,label,given_label,item,fingerprint,list", {0: ""}),
        ("row,label", {}),
        ("row,label,given_label,note", {}),
    ],
)
def test_a_blank_drops_only_under_the_header_of_an_earlier_page(tickets, command, header, expected):
    assert changes(command, f"{header}\n0{',' * header.count(',')}\n")[1] == expected


def test_a_blank_in_the_sample_decides_nothing(tickets, command):
    sample = pd.read_csv("run/rows_to_check.csv").assign(label="")
    assert changes(command, sample.to_csv(index=False))[1] == {}


def test_a_line_that_was_copied_or_given_another_row_is_named(tickets, command):
    line = pd.read_csv("run/suspects.csv").query("row == 4").assign(label="delivery")
    with pytest.raises(InputError, match=r"line 3 names row 9, but has the fingerprint of row 4"):
        changes(command, pd.concat([line, line.assign(row=9)]).to_csv(index=False))
    said, changed = changes(command, line.assign(row=9).to_csv(index=False))
    assert "name different rows" in said and changed == {4: "delivery"}


def test_for_clean_a_bare_number_is_the_row_of_the_fit_wherever_it_now_stands(tickets, command):
    tickets[0][::-1].to_csv("reversed.csv", index=False)
    assert changes(command, "row,label\n4,delivery\n", "reversed.csv")[1] == {295: "delivery"}
    with pytest.raises(InputError, match="row 4 of the data is not labelled 'delivery'"):
        changes(command, "row,given_label,label\n4,delivery,<drop>\n", "reversed.csv")


class TestAfterASpreadsheet:
    """It has turned the class 1.10 into 1.1, and the id 000007 into 7."""

    @pytest.fixture(autouse=True)
    def codes(self, tmp_path, monkeypatch, quick_fits, command):
        monkeypatch.chdir(tmp_path)
        truth, names = np.arange(60) % 3, np.array(["1.1", "1.10", "2.1"])
        x = 3 * truth + np.random.default_rng(0).normal(size=60)
        ids = [f"{7 * row:06}" for row in range(60)]
        table = pd.DataFrame({"id": ids, "x": x, "label": names[truth]})
        table.to_csv("data.csv", index=False)
        command("fit", dataset="data.csv", workdir="run")
        return table

    def test_a_class_that_became_another_is_refused(self, command):
        line = pd.read_csv("run/suspects.csv").query("row == 1")
        with pytest.raises(
            InputError, match=r"given_label is '1.1', but the row is labelled '1.10'"
        ):
            changes(command, line.assign(label=line.given_label).to_csv(index=False))
        with pytest.raises(InputError, match=r"may have turned its label '1\.10' into '1\.1'"):
            changes(command, "id,label\n7,1.1\n")
        with pytest.raises(InputError, match=r"may have turned its label '1\.10' into '1\.1'"):
            changes(command, "row,label\n1,1.1\n")
        assert changes(command, "id,given_label,label\n7,1.10,1.1\n")[1] == {1: "1.1"}

    def test_an_id_is_found_without_its_zeros_or_the_cause_is_named(self, command, codes):
        assert changes(command, "id,label\n7,2.1\n0,2.1\n")[1] == {0: "2.1", 1: "2.1"}
        with pytest.raises(InputError, match="a spreadsheet has rounded its id"):
            changes(command, "id,label\n1.23457E+17,2.1\n7,2.1\n")
        with pytest.raises(InputError, match="no row has any of this file's ids"):
            changes(command, "id,label\n07-Jan,2.1\n")
        # Here it is the data that has been through the spreadsheet.
        lines = pd.read_csv("run/suspects.csv", dtype=str).query("row == '0'").assign(label="2.1")
        codes.assign(id=codes.id.mask(codes.index == 0, "0")).to_csv("resaved.csv", index=False)
        with pytest.raises(InputError, match="vanished while other rows appeared"):
            changes(command, lines.to_csv(index=False), "resaved.csv")
