"""Decisions over several rounds of `fit`, with the detours that people take."""

import json
import os
import pathlib
import resource
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import robust_clip as rc
from robust_clip._src.errors import InputError, RunError, Stopped
from robust_clip.audit import annotators
from robust_clip.fit import cross_validation, rounds


def decide(name, labels, workdir="run"):
    """Saves some lines of suspects.csv, with a label each."""
    suspects = pd.read_csv(f"{workdir}/suspects.csv").set_index("row", drop=False)
    suspects.loc[list(labels)].assign(label=list(labels.values())).to_csv(name, index=False)


def standing(workdir="run"):
    result = json.loads(pathlib.Path(workdir, "result.json").read_text())
    return {entry["row"]: entry["label"] for entry in result["decisions"]}


def refit(command, **flags):
    return command("fit", **{"dataset": "data.csv", "workdir": "run"} | flags)


def test_decisions_add_up_and_the_later_wins_and_one_can_be_withdrawn(tickets, command):
    first = dict.fromkeys(range(10), "delivery")
    second = dict.fromkeys(range(9, 15), "billing")
    decide("a.csv", first)
    pd.DataFrame(second.items(), columns=["row", "label"]).to_csv("b.csv", index=False)
    refit(command, decisions="a.csv")
    refit(command, decisions="b.csv")
    assert standing() == first | second and len(standing()) == 15
    assert "already finished" in refit(command, decisions="b.csv")
    assert "already finished" in refit(command)

    decide("c.csv", {0: "<withdrawn>", 1: "<drop>", 200: "<Withdrawn>"})
    refit(command, decisions="c.csv")
    expected = {row: label for row, label in (first | second | {1: ""}).items() if row}
    assert standing() == expected
    notes = pd.read_csv("run/suspects.csv", keep_default_na=False).set_index("row").note
    assert notes[[0, 1, 2, 9]].tolist() == ["", "dropped", "corrected", "confirmed"]
    table = pd.read_csv("run/all_decisions.csv", keep_default_na=False)
    assert dict(zip(table.row, table.label, strict=True)) == expected | {1: "<drop>"}
    command("clean", workdir="run", output="clean.csv")
    labels = pd.read_csv("clean.csv", keep_default_na=False).label
    assert labels.tolist() == [expected.get(row, old) for row, old in tickets[0].label.items()]


def test_an_edit_to_the_workdirs_table_counts_and_the_edited_copy_is_kept(tickets, command):
    decide("a.csv", {0: "delivery", 1: "delivery"})
    refit(command, decisions="a.csv")
    table = pd.read_csv("run/all_decisions.csv").assign(label=["<withdrawn>", "delivery"], why="!")
    table.to_csv("run/all_decisions.csv", index=False)
    # A later file repeats the earlier lines, as the page's do, and they do not undo the edit.
    decide("b.csv", {0: "delivery", 1: "delivery", 2: "billing"})
    assert "1 as reviewed" in command("clean", workdir="run", decisions="b.csv", output="clean.csv")
    refit(command, decisions="a.csv")
    assert "already finished" in refit(command, decisions="a.csv")
    assert standing() == {1: "delivery"}
    pd.testing.assert_frame_equal(pd.read_csv("run/all_decisions.edited1.csv"), table)
    assert "already finished" in refit(command, decisions="run/all_decisions.csv")


def test_a_stopped_round_forgets_no_earlier_one(tickets, command, monkeypatch):
    decide("a.csv", {0: "delivery"})
    decide("b.csv", {1: "delivery"})
    refit(command, decisions="a.csv")

    def stop(*_):
        raise Stopped("", 15)

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(cross_validation, "fit", stop)
        refit(command, decisions="b.csv")
    refit(command, decisions="b.csv")
    assert standing() == {0: "delivery", 1: "delivery"}


@pytest.mark.parametrize("workdir", ["run", "new"])
@pytest.mark.parametrize("change", ["added", "removed"])
def test_decisions_follow_their_rows_when_rows_are_sorted_and_added_or_removed(
    tickets, command, workdir, change
):
    table, truth = tickets
    wrong = truth[truth != table.label][:10].to_dict()
    decide("a.csv", wrong)
    deleted = next(iter(wrong))
    added = table[:20].assign(f0=table.f0 + 0.5).set_axis(range(300, 320))
    moved = pd.concat([table, added]) if change == "added" else table.drop(deleted)
    moved = moved.sort_values(["label", "f0"])
    moved.to_csv("data.csv", index=False)
    output = refit(command, decisions="a.csv", workdir=workdir)
    if change == "removed":
        assert f"are not applied: 1 (f0: {table.f0[deleted]};" in output
        del wrong[deleted]
    assert {moved.index[row]: label for row, label in standing(workdir).items()} == wrong
    assert "already finished" in refit(command, decisions="a.csv", workdir=workdir)


def test_a_bare_row_number_is_refused_once_the_rows_have_moved(tickets, command):
    table, _ = tickets
    pathlib.Path("old.csv").write_text(
        "row,label,given_label\n0,delivery,billing\n1,delivery,billing\n"
    )
    refit(command, decisions="old.csv")
    assert standing() == {0: "delivery", 1: "delivery"}
    before = pathlib.Path("run/config.json").read_bytes()
    table.sort_values(["label", "f0"]).to_csv("data.csv", index=False)
    pathlib.Path("more.csv").write_text("row,label\n2,billing\n")
    with pytest.raises(InputError, match="line 2 names its row only by number"):
        refit(command, decisions="more.csv")
    with pytest.raises(InputError, match=r"add --decisions=.*all_decisions\.csv"):
        refit(command)
    assert pathlib.Path("run/config.json").read_bytes() == before
    # Row 0 now has the label that it was to get, which alone would prove nothing.
    table.iloc[[299, *range(299)]].to_csv("data.csv", index=False)
    with pytest.raises(InputError, match="its rows have moved"):
        refit(command, decisions="old.csv", workdir="new")
    assert not pathlib.Path("new").exists()


def test_other_data_or_other_settings_never_replace_a_fit(tickets, command):
    decide("a.csv", {0: "delivery"})
    with pytest.raises(InputError, match="holds a run with --seed=0"):
        refit(command, decisions="a.csv", seed=1)
    tickets[0].assign(f0=np.arange(300) / 7).to_csv("data.csv", index=False)
    with pytest.raises(InputError, match="holds a run with other data"):
        refit(command, decisions="a.csv")


def test_a_file_may_name_rows_by_their_ids_and_a_newer_download_is_pointed_out(tickets, command):
    tickets[0].assign(ticket=[f"=T{row}" for row in range(300)]).to_csv("data.csv", index=False)
    pathlib.Path("decisions.csv").write_text(
        "ticket,label\n'=T7,delivery\n=T8,<Drop>\nT999,billing\n"
    )
    pathlib.Path("decisions (1).csv").write_text("row,label\n")
    os.utime("decisions.csv", (0, 0))
    output = refit(command, decisions="decisions.csv", workdir="new")
    assert standing("new") == {7: "delivery", 8: ""}
    assert "not applied: 1 (T999)" in output and "'decisions (1).csv', beside" in output


def test_decisions_name_the_photograph_and_clean_lists_them(
    tmp_path, monkeypatch, quick_fits, command
):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    for number in range(24):
        pixels = random.integers(60, size=(48, 48)) + 150 * (number < 12)
        path = pathlib.Path("photos", "light" if number < 12 else "dark", f"{number:02}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(path)
    flags = {"dataset": "photos", "encoder": "none"}
    refit(command, **flags)
    decide("a.csv", {1: "<drop>", 5: "light"})
    pathlib.Path("photos/dark/13.png").unlink()
    assert "not applied: 1 (dark/13.png)" in refit(command, **flags, decisions="a.csv")
    notes = pd.read_csv("run/suspects.csv").dropna(subset="note")
    assert notes[["file", "note"]].to_numpy().tolist() == [["dark/17.png", "corrected"]]

    command("clean", workdir="run", output="fixes.csv")
    fixes = pd.read_csv("fixes.csv")[["file", "given_label", "label", "reason"]]
    assert fixes.to_numpy().tolist() == [["dark/17.png", "dark", "light", "reviewed"]]
    shutil.move("photos/dark/17.png", "photos/light/moved.png")
    assert "0 as reviewed" in command("clean", workdir="run", output="none.csv")
    # Another photograph takes the name of the one that was dropped.
    shutil.move("photos/dark/14.png", "photos/dark/13.png")
    with pytest.raises(
        InputError, match=r"dark/13\.png .*: its file now belongs to other contents"
    ):
        refit(command, **flags, decisions="a.csv")
    pd.read_csv("a.csv")[:1].assign(label="<withdrawn>").to_csv("b.csv", index=False)
    refit(command, **flags, decisions="b.csv")
    assert pd.read_csv("run/all_decisions.csv").item.tolist() == ["light/moved.png"]


@pytest.mark.parametrize(("name", "workdir"), [("fit", "run"), ("fit", "new"), ("clean", "run")])
def test_decided_rows_that_were_edited_are_not_taken_for_deleted(tickets, command, name, workdir):
    table, _ = tickets
    decided = dict.fromkeys([3, 7], "delivery")
    decide("a.csv", decided)
    table.loc[list(decided), "f7"] += 0.001
    table.to_csv("edited.csv", index=False)
    before, flags = pathlib.Path("run/config.json").read_bytes(), {"dataset": "edited.csv"}
    more = {"output": "out.csv"} if name == "clean" else {}
    with pytest.raises(InputError, match=r"may have been edited: 2 .*take the column fingerprint"):
        command(name, workdir=workdir, decisions="a.csv", **flags, **more)
    assert pathlib.Path("run/config.json").read_bytes() == before and not os.path.exists("new")
    if workdir == "new":  # The way on that the message gives.
        pd.read_csv("a.csv").drop(columns="fingerprint").to_csv("b.csv", index=False)
        refit(command, workdir="new", decisions="b.csv", **flags)
        assert standing("new") == decided


def test_a_row_that_was_deleted_in_an_earlier_round_lets_others_be_added(tickets, command):
    table, _ = tickets
    decide("a.csv", {0: "<drop>"})
    table[1:].to_csv("data.csv", index=False)
    refit(command, decisions="a.csv")
    pd.concat([table[1:], table[:5].assign(f0=9.5)]).to_csv("data.csv", index=False)
    assert "Read 304 rows" in refit(command, decisions="a.csv")


def test_a_file_that_was_applied_before_changes_nothing(tickets, command):
    decide("b.csv", {0: "delivery", 1: "delivery"})
    decide("c.csv", {0: "billing"})
    refit(command, decisions="b.csv")
    shutil.copy("run/all_decisions.csv", "stale.csv")  # Other bytes, but the same decisions.
    assert "overrule an earlier decision: 1" in refit(command, decisions="c.csv")
    output = refit(command, decisions="b.csv")
    assert "b.csv was applied before" in output and "already finished" in output
    pd.read_csv("b.csv")[::-1].to_csv("resaved.csv", index=False, sep=";")
    assert "overruled since" in refit(command, decisions="resaved.csv")
    for file in ("b.csv", "stale.csv"):
        assert "1 as reviewed" in command(
            "clean", workdir="run", decisions=file, output=f"{file}.out"
        )
    assert standing() == {0: "billing", 1: "delivery"}


def test_two_commands_at_once_lose_no_round(tickets, command, monkeypatch):
    decide("a.csv", {0: "delivery"})
    decide("b.csv", {1: "delivery"})
    real = rounds.advanced

    def meanwhile(*arguments):
        monkeypatch.setattr(rounds, "advanced", real)
        with pytest.raises(InputError, match="Another command"):
            refit(command, decisions="b.csv")
        return real(*arguments)

    monkeypatch.setattr(rounds, "advanced", meanwhile)
    refit(command, decisions="a.csv")
    assert standing() == {0: "delivery"}


def test_after_a_failed_write_the_old_results_still_serve(tickets, command):
    decide("a.csv", {0: "delivery"})
    refit(command, decisions="a.csv")
    table = pathlib.Path("run/all_decisions.csv")
    table.write_text(table.read_text().replace("delivery", "<drop>"))
    names = ("config.json", "result.json", "model.npz", "suspects.csv", "all_decisions.csv")
    before = [pathlib.Path("run", name).read_bytes() for name in names]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(RunError, match=r"report\.html: File too large.*intact"):
            refit(command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [pathlib.Path("run", name).read_bytes() for name in names] == before
    assert len(rc.load("run").predict("data.csv")) == 300
    refit(command)
    assert standing() == {0: ""} and not list(pathlib.Path("run").glob(".*part*"))


def test_an_edit_to_the_table_during_a_fit_is_not_written_over(tickets, command, monkeypatch):
    decide("a.csv", {0: "delivery"})
    decide("b.csv", {1: "delivery"})
    refit(command, decisions="a.csv")
    table, real = pathlib.Path("run/all_decisions.csv"), cross_validation.fit

    def meanwhile(*arguments):
        table.write_text(table.read_text().replace("delivery", "<drop>"))
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="edited meanwhile"):
        patch.setattr(cross_validation, "fit", meanwhile)
        refit(command, decisions="b.csv")
    refit(command, decisions="b.csv")
    assert standing() == {0: "", 1: "delivery"}


def test_votes_are_combined_again_only_when_there_is_something_new(tickets, command, monkeypatch):
    table, truth = tickets
    table.drop(columns="label").assign(a=table.label, b=truth, c=truth).to_csv("v.csv", index=False)
    real, seen = annotators.fit, []

    def counted(ballots, probabilities, checked, trusted):
        seen.append((probabilities is not None, int(np.sum(checked >= 0))))
        return real(ballots, probabilities, checked, trusted)

    monkeypatch.setattr(annotators, "fit", counted)
    flags = {"dataset": "v.csv", "label": "a:b:c", "workdir": "voted"}
    refit(command, **flags)
    assert seen == [(False, 0), (True, 0)]
    decide("a.csv", {0: "delivery"}, "voted")
    refit(command, decisions="a.csv", **flags)
    assert seen[2:] == [(False, 0), (False, 1), (True, 1)]


def test_a_bare_row_number_serves_after_an_ignored_cell_was_edited(tickets, command):
    table = tickets[0].assign(remark="none")
    table.to_csv("data.csv", index=False)
    refit(command, ignore="remark", workdir="own")
    table.assign(remark=["checked", *table.remark[1:]]).to_csv("data.csv", index=False)
    pathlib.Path("a.csv").write_text("row,label\n0,delivery\n")
    refit(command, ignore="remark", workdir="own", decisions="a.csv")
    assert standing("own") == {0: "delivery"}


def test_clean_follows_rows_after_a_column_was_added_to_the_suspects(tickets, command):
    pd.read_csv("run/suspects.csv").assign(comment="").to_csv("run/suspects.csv", index=False)
    decide("a.csv", {0: "delivery"})
    tickets[0][::-1].to_csv("reversed.csv", index=False)
    command("clean", workdir="run", dataset="reversed.csv", decisions="a.csv", output="out.csv")
    assert pd.read_csv("out.csv").label.tolist() == [*tickets[0].label[:0:-1], "delivery"]
