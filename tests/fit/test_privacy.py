"""An ignored column is shown nowhere, and nothing is more readable than what it derives from."""

import os
import pathlib
import stat

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import robust_clip as rc
from robust_clip.runs import storage
from robust_clip.runs.access import Access


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def files(folder):
    return [path for path in pathlib.Path(folder).rglob("*") if path.is_file()]


def open_to_others(folder):
    return [path for path in files(folder) if mode(path) & 0o077 and path.stat().st_size]


@pytest.mark.parametrize("more", [{}, {"id": "account"}], ids=["ignored", "also the id"])
def test_an_ignored_column_is_in_no_file_but_cleans_copy(tickets, command, more):
    table = tickets[0].copy()
    table.insert(0, "account", [f"SECRÉT-{row}" for row in range(300)])
    table.to_csv("t.csv", index=False, encoding="cp1252")
    flags = {"dataset": "t.csv", "workdir": "new", "ignore": "account", **more}
    command("fit", **flags)
    lines = pd.read_csv("new/suspects.csv").query("row < 2").assign(label=["<drop>", "delivery"])
    # As an earlier release's file would have them; and the first row is then deleted.
    lines.assign(item=table.account[lines.row].to_numpy()).to_csv("d.csv", index=False)
    table[1:].to_csv("t.csv", index=False, encoding="cp1252")
    command("fit", decisions="d.csv", **flags)
    if more:  # An id that no row has must not be kept for later.
        pathlib.Path("e.csv").write_text("account,label\nSECRÉT-5,billing\nSECRÉT-999,billing\n")
        command("fit", decisions="e.csv", **flags)
    assert not [path for path in files("new") if b"SECR" in path.read_bytes()]
    assert "f0: " in pd.read_csv("new/suspects.csv").item[0]
    command("clean", workdir="new", output="out.csv")
    assert pd.read_csv("out.csv", encoding="cp1252").account.tolist() == table.account[1:].tolist()


def test_all_that_fit_derives_from_a_private_file_is_private(tickets, command):
    assert mode("run/report.html") == 0o644
    os.chmod("data.csv", 0o600)
    assert "already finished" in command("fit", dataset="data.csv", workdir="run")
    command("fit", dataset="data.csv", workdir="new")
    tickets[0].to_csv("public.csv", index=False)
    command("predict", dataset="public.csv", workdir="new", output="new/p.csv")
    command("clean", dataset="public.csv", workdir="new", output="new/clean.csv")
    assert not open_to_others("run") and not open_to_others("new") and len(files("new")) > 10


def test_one_private_photograph_makes_its_results_and_their_cache_private(
    tmp_path, monkeypatch, quick_fits, command
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for number in range(12):
        pixels = np.random.default_rng(number).integers(60, size=(48, 48)) + 150 * (number % 2)
        Image.fromarray(pixels.astype(np.uint8)).save(f"{number}.png")
    table = pd.DataFrame({"path": [f"{number}.png" for number in range(12)], "label": [0, 1] * 6})
    table.to_csv("t.csv", index=False)
    os.chmod("7.png", 0o600)
    command("fit", dataset="t.csv", workdir="run", encoder="none")
    assert not open_to_others("run")
    assert [mode(path) for path in files("cache/robust_clip/embeddings")] == [0o600]


@pytest.mark.slow
def test_all_that_a_sweep_derives_from_a_private_file_is_private(tickets, command):
    os.chmod("data.csv", 0o600)
    flags = {"model": "linear", "epochs": 1, "example_history": True, "export_labels": True}
    rc.sweep("data.csv", workdir="sweep", **flags)
    command("report", workdir="sweep")
    names = {path.name for path in files("sweep")}
    assert {"labels.csv", "examples.csv", "progress.json", "report.html"} <= names
    assert not open_to_others("sweep")


def test_a_private_folder_counts_unless_it_holds_the_copy_too(tmp_path):
    (tmp_path / "home").mkdir(0o700)
    (source := tmp_path / "home/data.csv").write_text("a")
    for name, expected in (("home/copy", 0o644), ("copy", 0o600)):
        storage.write(tmp_path / name, "a", Access.of([source]))
        assert mode(tmp_path / name) == expected


def test_only_the_sources_own_group_keeps_its_access(tmp_path):
    other = 54321 if os.geteuid() == 0 else max(os.getgroups(), default=os.getgid())
    for name, group in (("ours", os.getgid()), ("theirs", other)):
        (tmp_path / name).write_text("a")
        (tmp_path / name).chmod(0o640)
        os.chown(tmp_path / name, -1, group)
    storage.write(tmp_path / "one", "a", Access.of([tmp_path / "theirs"]))
    assert (mode(tmp_path / "one"), (tmp_path / "one").stat().st_gid) == (0o640, other)
    storage.write(tmp_path / "both", "a", Access.of([tmp_path / "ours", tmp_path / "theirs"]))
    assert mode(tmp_path / "both") == (0o640 if other == os.getgid() else 0o600)
