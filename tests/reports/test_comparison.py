"""The paper's table, and which runs a report may pool."""

import base64
import re
import shutil
import types

import hypothesis
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st
from scipy import stats

from robust_clip._src.errors import InputError
from robust_clip.experiment.settings import Settings
from robust_clip.reports import comparison, exports, report, significance, summary, tuning

DEFAULTS = Settings().to_json()
QUICK = {"model": "linear", "epochs": 1, "seed": "0,1"}
SCORES = {"ce": [0.60, 0.70, 0.80], "gce": [0.62, 0.719, 0.82], "sce": [0.70, 0.55, 0.80]}


def entry(scores, **given):
    """A finished run. `scores` is its test accuracy, or that after each epoch."""
    history = [{"epoch": i, "test_accuracy": s} for i, s in enumerate(np.atleast_1d(scores), 1)]
    wrong = 0.9 * given.get("noise_rate", 0)
    result = {"test_accuracy": history[-1]["test_accuracy"], "realized_noise_rate": wrong}
    data = {"fingerprint": "", "source": {"examples": "a", "noisy_labels": ""}}
    run = types.SimpleNamespace(result=result, history=history)
    return summary.Entry(str(given), DEFAULTS | given, given, data, None, run)


def entries(scores, rates=(0,)):
    return [
        entry(score - rate, loss=loss, noise_rate=rate, seed=seed)
        for loss in scores
        for rate in rates
        for seed, score in enumerate(scores[loss])
    ]


def paper(scores, rates=(0,)):
    (found,) = comparison.comparisons(summary.groups(entries(scores, rates)))
    return found


def test_the_best_is_bold_and_the_test_is_paired_by_seed():
    found = paper(SCORES, rates=(0, 0.5))
    # ce and gce overlap widely, but gce wins on every seed. 0.1 / sqrt(3) is 0.0577.
    header, _, *body = exports.as_markdown(found.rows).splitlines()
    assert [header, *body] == [
        "| Method | Symmetric 0% | Symmetric 50% |",
        "| Wrong labels (%) | 0.0 | 45.0 |",
        "| CE | 70.00 ± 5.77 | 20.00 ± 5.77 |",
        "| GCE | **71.97 ± 5.77** | **21.97 ± 5.77** |",
        "| SCE | 68.33 ± 7.26 † | 18.33 ± 7.26 † |",
    ]
    expected = [stats.ttest_rel(SCORES[loss], SCORES["gce"]).pvalue for loss in ("ce", "sce")]
    assert sorted(found.p_values.values()) == pytest.approx(sorted(2 * expected))
    latex = exports.as_latex(found.rows, header_rows=2).splitlines()
    assert [latex[1], latex[4], latex[-2]] == [r"\toprule", r"\midrule", r"\bottomrule"]
    assert r"\textbf{71.97 $\pm$ 5.77}" in latex[6]


def test_a_gap_that_passes_alone_is_no_claim_among_several_rows():
    scores = SCORES | {"gce": [0.62, 0.71, 0.82]}
    alone = stats.ttest_rel(scores["ce"], scores["gce"]).pvalue
    assert alone < 0.05 < 2 * alone
    assert "†" not in paper({loss: scores[loss] for loss in ("ce", "gce")}).rows[2][1]
    assert "†" in paper(scores).rows[2][1]
    assert paper(scores).corrected[0] == pytest.approx(2 * alone)


@hypothesis.given(st.lists(st.floats(0, 1), max_size=8), st.floats(0.001, 0.5))
def test_holm_rejects_what_the_stepwise_procedure_does(p_values, level):
    rejected = set()
    for rank, index in enumerate(np.argsort(p_values)):
        if p_values[index] * (len(p_values) - rank) >= level:
            break
        rejected.add(index)
    corrected = significance.holm(dict(enumerate(p_values)) | {-1: float("nan")})
    assert {index for index, p in corrected.items() if p < level} == rejected


@pytest.mark.parametrize(("seeds", "p_value"), [(2, 0.5), (3, 0.25), (7, 1 / 64)])
def test_equal_gaps_are_worth_only_their_signs(seeds, p_value):
    scores = np.linspace(0.5, 0.8, seeds)
    found = paper({"ce": scores, "gce": scores + 1 / 45})
    assert found.p_values == {0: pytest.approx(p_value)}
    assert ("†" in found.rows[2][1]) == (seeds < 7)


def test_rows_have_the_names_of_a_paper_and_can_be_renamed(tmp_path):
    runs = [
        entry(0.5),
        entry(0.6, loss="gce", clip="cl", tau=10.0),
        entry(0.7, method="elr", elr_strength=7.0),
        entry(0.8, method="mine:Method"),
    ]
    report.write(tmp_path, runs, [], names={"mine:Method": "Ours & co"})
    names = ["CE", "GCE + CL-clipping (tau 10)", "ELR (strength 7)", "Ours & co"]
    assert pd.read_csv(tmp_path / "report.csv").name.tolist() == names
    assert r"Ours \& co & \textbf{80.00}" in (tmp_path / "report.tex").read_text()
    assert "<td>Ours &amp; co</td>" in (tmp_path / "report.html").read_text()
    with pytest.raises(InputError, match=r"called 'ELR \(7\)'. Did you mean ELR \(strength 7\)"):
        report.write(tmp_path, runs, [], names={"ELR (7)": "x"})
    with pytest.raises(InputError, match="two rows or columns 'CE'"):
        report.write(tmp_path, runs, [], names={"mine:Method": "CE"})


def test_two_seeds_have_one_kind_of_error_and_each_row_one_name_in_every_output(tmp_path):
    scores = {"ce": [0.7426, 0.8646], "gce": [0.80, 0.90]}
    runs = [
        entry(score, loss=loss, seed=seed, model=model)
        for loss in scores
        for model in ("mlp", "linear")
        for seed, score in enumerate(scores[loss])
    ]
    for run in runs:
        run.result["test_recall"] = {"a": 0.5}
    report.write(tmp_path, runs, [], names={"GCE (mlp)": "Ours"})
    names = {"CE (mlp)", "CE (linear)", "Ours", "GCE (linear)"}
    assert set(pd.read_csv(tmp_path / "report.csv").name) == names
    page = (tmp_path / "report.html").read_text()
    tex = (tmp_path / "report.tex").read_text().replace(r"$\pm$", "±")
    printed = str(tuning.select(runs, {"GCE (mlp)": "Ours"}))
    for text in (page, tex, printed, (tmp_path / "report.md").read_text()):
        # The standard error of two values is half their gap.
        assert set(re.findall(r"[\d.]+ ± [\d.]+", text)) == {"80.36 ± 6.10", "85.00 ± 5.00"}
        assert all(name in text for name in names) and "GCE (mlp)" not in text
    tables = re.findall(r'<table class="results">(.*?)</table>', page, re.S)
    assert len(tables) == 3
    for table in tables:
        assert set(re.findall(r"<tr><td>(.*?)</td>", table)) == names
    plot = base64.b64decode(re.search('base64,([^"]+)', page)[1]).decode()
    assert all(f">{name}<" in plot for name in names)


def test_the_last_epochs_can_be_averaged_and_too_few_are_named(tmp_path):
    runs = [entry([0.1, 0.5, 0.6, 0.4], loss="ce"), entry([0.2, 0.45], loss="gce")]
    report.write(tmp_path, runs, [], last_epochs=3)
    means = pd.read_csv(tmp_path / "report.csv").test_accuracy_mean
    assert means.tolist() == pytest.approx([0.5, 0.325])
    text = (tmp_path / "report.md").read_text()
    assert "| CE | **50.00** |" in text and "mean over its last 3 epochs" in text
    assert "1 of the 2 runs were scored at fewer than 3" in text


@pytest.mark.slow
def test_whatever_differs_between_rows_is_shown(command, blobs, tmp_path):
    flags = QUICK | {"dataset": blobs(), "seed": 0, "method": "supervised,elr", "mixup": 0.2}
    assert "CE (mixup 0.2)" in command("sweep", workdir=tmp_path, **flags)
    command("report", workdir=tmp_path, names="ELR=Liu et al.;", last_epochs=1)
    for name in ("report.html", "report.md", "report.tex"):
        text = (tmp_path / name).read_text().replace("\\_", "_")
        assert "CE (mixup 0.2)" in text and "Liu et al." in text and "elr_strength" in text
    table = pd.read_csv(tmp_path / "report.csv").fillna(0)
    assert (table.mixup.tolist(), table.elr_strength.tolist()) == ([0.2, 0], [0, 3])


def test_a_seed_counts_once_and_other_data_under_one_name_stays_apart(command, blobs, tmp_path):
    data, runs = shutil.copy(blobs(), tmp_path / "data.npz"), tmp_path / "runs"
    for name in "ab":
        command("sweep", dataset=data, workdir=runs / name, **QUICK)
    command("report", workdir=runs)
    assert pd.read_csv(runs / "report.csv").finished.tolist() == [2]
    assert "2 more repeat" in (runs / "report.html").read_text()
    with np.load(blobs()) as arrays:
        np.savez(data, **dict(arrays) | {"x_train": -arrays["x_train"]})
    command("sweep", dataset=data, workdir=runs / "c", **QUICK | {"seed": 7})
    command("report", workdir=runs)
    table = pd.read_csv(runs / "report.csv")
    assert table.finished.tolist() == [2, 1] and table.data.nunique() == 2
