"""`fit` offers a random sample, and reports what the checks on it measure."""

import json
import pathlib
import re

import numpy as np
import pandas as pd
import pytest


def to_check():
    return pd.read_csv("run/rows_to_check.csv")


def check(name, truth, count):
    """Fills in the first lines of the sample, and leaves the others as they are."""
    lines = to_check()
    lines.loc[: count - 1, "label"] = truth.to_numpy()[lines.row[:count]]
    lines.to_csv(name, index=False)
    return lines[:count]


@pytest.fixture
def refit(command):
    def run(**flags):
        flags = {"dataset": "data.csv", "workdir": "run"} | flags
        output = command("fit", **flags)
        return json.loads(pathlib.Path(flags["workdir"], "result.json").read_text()), output

    return run


def test_checks_add_up_over_rounds_and_a_sort_until_the_rate_is_exact(tickets, refit):
    table, truth = tickets
    wrong = table.label != truth
    assert refit()[0]["interval_source"] is None
    first = check("a.csv", truth, 100)
    result, output = refit(decisions="a.csv")
    low, high = result["noise_rate_interval"]
    assert result["interval_source"] == "sample" and low <= wrong.mean() < high < low + 0.15
    assert len(result["decisions"]) == result["measured"]["size"] == 100
    assert "Measured on 100 random rows" in output and "more rows" in output
    low, high = result["measured"]["remaining_noise_rate_interval"]
    assert low <= wrong.drop(first.row).sum() / 300 < high

    check("b.csv", truth, 300)
    table.sort_values("f0").to_csv("data.csv", index=False)
    measured = refit(decisions="b.csv")[0]["measured"]
    assert measured["noise_rate_interval"] == pytest.approx([wrong.mean()] * 2)
    assert measured["remaining_noise_rate_interval"] == pytest.approx([0, 0])
    assert to_check().fingerprint[:100].tolist() == first.fingerprint.tolist()


def test_rows_that_were_reviewed_as_suspects_measure_nothing(tickets, refit):
    _, truth = tickets
    suspects = pd.read_csv("run/suspects.csv")
    suspects.assign(label=truth[suspects.row].to_numpy())[:250].to_csv("a.csv", index=False)
    result, _ = refit(decisions="a.csv")
    assert result["interval_source"] is None and result["measured"] is None

    # Nor do they fill a gap in the sample, though second thoughts on a check do count.
    lines = check("b.csv", truth, 60)
    gap = 30 + int(np.argmax(lines.row[30:].isin(suspects.row[:250])))
    lines.drop(gap).to_csv("b.csv", index=False)
    refit(decisions="b.csv")
    pathlib.Path("c.csv").write_text(f"row,label\n{lines.row[0]},<drop>\n")
    result, output = refit(decisions="c.csv")
    assert result["measured"]["size"] == gap and f"Row {lines.row[gap]} was skipped" in output


def test_checks_that_cannot_be_counted_say_why(tickets, refit):
    table, truth = tickets
    check("few.csv", truth, 5)
    result, output = refit(decisions="few.csv")
    assert result["interval_source"] is None and "Only 5 of the sample's rows" in output
    lines = check("a.csv", truth, 50)
    result, output = refit(decisions="a.csv", workdir="new")
    assert result["interval_source"] is None and "sample of another workdir" in output
    table.drop(to_check().row[60]).to_csv("data.csv", index=False)
    result, output = refit(decisions="a.csv")
    assert result["interval_source"] is None and "as measured on 50 rows" in output
    assert len(to_check()) == 299 and to_check().list[0] != lines.list[0]


def test_a_sample_that_contradicts_the_model_withdraws_its_flags(tickets, refit):
    """The labels were right after all, however odd they look to the model."""
    table, _ = tickets
    before, _ = refit()
    check("a.csv", table.label, 200)
    result, _ = refit(decisions="a.csv")
    assert before["verdict"] == "ok" and before["flagged"] > 15
    assert result["estimated_noise_rate"] == 0 and result["flagged"] == 0
    assert pd.read_csv("run/suspects.csv").score.max() < 0.5


def test_there_is_no_interval_until_a_sample_is_checked(tmp_path, monkeypatch, quick_fits, refit):
    """Labels near the boundary are wrong in a regular way, which the model learns."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    x = random.normal(size=(600, 2))
    truth = pd.Series(np.where(x[:, 0] > 0, "yes", "no"))
    given = np.where((x[:, 0] > -0.4) ^ (random.random(600) < 0.04), "yes", "no")
    pd.DataFrame(x).add_prefix("x").assign(label=given).to_csv("data.csv", index=False)
    result, output = refit()
    page = pathlib.Path("run/report.html").read_text()
    assert result["noise_rate_interval"] is None and result["estimated_noise_rate"] < 0.1
    for text in (output, page):
        assert "model's guess" in text and not re.search(r"% to \d", text)
    assert page.index("First check the random sample") < page.index("Verdict")
    check("a.csv", truth, 150)
    result, output = refit(decisions="a.csv")
    low, high = result["noise_rate_interval"]
    assert 0.1 < low < np.mean(given != truth) < high and "not measured" not in output


def test_a_measurement_stands_when_decided_rows_are_deleted(tickets, refit):
    table, truth = tickets
    wrong = table.index[table.label != truth]
    lines = check("a.csv", truth, 40)
    refit(decisions="a.csv")
    # Some are among the checks, and the others were yet to be checked.
    deleted = [*wrong[wrong.isin(lines.row)][:3], *wrong[~wrong.isin(lines.row)][:3]]
    suspects = pd.read_csv("run/suspects.csv")
    suspects[suspects.row.isin(deleted)].assign(label="<drop>").to_csv("b.csv", index=False)
    table, truth = table.drop(deleted), truth.drop(deleted)
    table.to_csv("data.csv", index=False)
    assert refit(decisions="b.csv")[0]["measured"]["size"] >= 40
    check("c.csv", truth, 294)
    measured = refit(decisions="c.csv")[0]["measured"]
    assert measured["noise_rate_interval"] == pytest.approx([(len(wrong) - 6) / 294] * 2)


def test_checked_rows_show_which_annotators_paste_random_answers(tickets, refit):
    table, truth = tickets
    random, names = np.random.default_rng(0), np.array(["billing", "delivery"])
    true, pasted = (truth == "delivery").to_numpy(), random.random(300) < 0.5
    votes = {f"h{j}": names[1 * (true ^ (random.random(300) < 0.1))] for j in range(3)}
    votes |= {f"b{j}": names[1 * (pasted ^ (random.random(300) < 0.03))] for j in range(4)}
    table.drop(columns="label").assign(**votes).to_csv("votes.csv", index=False)
    truth[::2].rename("label").to_csv("a.csv", index_label="row")
    refit(dataset="votes.csv", label=":".join(votes), workdir="voted", decisions="a.csv")
    rows = pd.read_csv("voted/suspects.csv").set_index("row").sort_index()
    assert (rows.suggested_label == truth).mean() > 0.95 > 0.6 > (rows.given_label == truth).mean()
    accuracy = pd.read_csv("voted/annotators.csv").set_index("annotator").accuracy
    assert accuracy.filter(like="b").max() < 0.6 and accuracy.filter(like="h").min() > 0.8
