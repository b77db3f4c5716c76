"""report.html in a real browser."""

import json
import os
import pathlib
import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import robust_clip as rc
from robust_clip.cli.main import dispatch
from robust_clip.fit import findings

pytestmark = pytest.mark.slow
MARKUP = "</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium")):
        assert not os.environ.get("CI"), "CI must have Chromium."
        pytest.skip("It needs Chromium.")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=["--disable-smooth-scrolling"])


class Report:
    """A laptop's window on run/report.html."""

    def __init__(self, page):
        self.page = page

    def open(self):
        self.page.goto(pathlib.Path("run/report.html").absolute().as_uri())
        self.page.keyboard.press("ArrowLeft")  # Any key brings the row into view.
        return self

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def click(self, name):
        self.page.get_by_role("button", name=name, exact=True).first.click()

    def text(self, name):
        return self.page.inner_text(f"#{name}")

    @property
    def row(self):
        return int(re.match(r"Row (\d+)", self.text("row-name"))[1])

    def save(self):
        """Saves into the current folder, tells the page so, and returns the file's path."""
        with self.page.expect_download() as saved:
            self.page.click("#save")
        assert saved.value.suggested_filename in self.text("fit-command")
        path = pathlib.Path(saved.value.suggested_filename).absolute()
        saved.value.save_as(path)
        self.name_file(path)
        return path

    def name_file(self, path):
        self.page.fill("#saved-as", str(path))
        self.page.locator("#saved-as").blur()

    def run(self, name):
        """Runs a command as the page gives it."""
        program, *arguments = shlex.split(self.text(f"{name}-command"))
        assert program == "robust-clip" and not dispatch(arguments)

    def is_on_screen(self, selector):
        box = self.page.locator(selector).first.bounding_box()
        return box["y"] >= 0 and box["y"] + box["height"] <= self.page.viewport_size["height"]


@pytest.fixture
def report(browser):
    """No test may raise an error in the page, open an alert, or make it fetch anything."""
    context, events = browser.new_context(viewport={"width": 1280, "height": 720}), []
    page = context.new_page()
    for event in ("dialog", "pageerror", "console"):
        page.on(event, events.append)
    page.on("request", lambda request: request.url.startswith("file:") or events.append(request))
    yield Report(page)
    context.close()
    assert not events


@pytest.fixture
def tickets(tickets, command):
    """Fitted again in this folder, which the page's commands then name."""
    shutil.rmtree("run")
    command("fit", dataset="data.csv", workdir="run")
    return tickets


def result():
    return json.loads(pathlib.Path("run/result.json").read_text())


def standing():
    return {entry["row"]: entry["label"] for entry in result()["decisions"]}


def test_a_review_from_the_keyboard_survives_a_reload_and_is_read_back(
    report, quick_fits, command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    truth, names = np.arange(6000) % 3, np.array(["<b>ant</b>", '=bee, "big"', "cow"])
    given = names[rc.noise.symmetric(truth, 3, 0.35, 0)]
    x = np.eye(3)[truth] + np.random.default_rng(0).normal(0, 0.1, (6000, 3))
    frame = pd.DataFrame(x).add_prefix("<i>x").assign(note=MARKUP, label=given)
    frame.to_csv("it's.csv", index=False)
    command("fit", dataset="it's.csv", workdir="run", encoder="none")
    first = rc.load("run").suspects.row[:4].tolist()

    page = report.open().page
    assert MARKUP in report.text("compare") and not page.locator("img, i, #compare b").count()
    report.press(*"kaddu")
    report.open().press("ArrowRight")
    assert report.text("progress") == "Suspect 4 of 2000; 3 decided"
    page.keyboard.type("c=b\n")
    report.save()
    report.run("fit")
    labels = [given[first[0]], names[truth[first[1]]], "", names[1]]
    assert standing() == dict(zip(first, labels, strict=True))


def test_no_row_is_decided_unseen(tickets, report):
    page = report.open().page
    page.click("#keep")
    before = page.evaluate("scrollY")
    report.press("Space", "Enter")
    assert report.text("progress") == "Suspect 2 of 50; 1 decided"
    page.wait_for_function(f"() => scrollY > {before}")  # Space scrolls, a moment later.
    page.evaluate(f"scrollTo(0, {before})")
    for _ in range(5):
        page.keyboard.down("a")
    page.keyboard.up("a")
    assert report.text("progress") == "Suspect 3 of 50; 2 decided"
    page.dblclick("#drop")
    assert report.text("progress") == "Suspect 4 of 50; 3 decided"
    page.focus("#keep")
    for _ in range(5):
        page.keyboard.down("Enter")
    page.keyboard.up("Enter")
    for _ in range(5):
        page.keyboard.down("Space")
    page.keyboard.up("Space")
    assert report.text("progress") == "Suspect 6 of 50; 5 decided"

    page.locator("footer").scroll_into_view_if_needed()
    report.press("k")
    assert "out of view" in report.text("message") and "5 decided" in report.text("progress")

    report.press(*"k" * 45, "d", "d")
    assert "Every row in it is decided" in report.text("end")
    report.press("ArrowLeft")
    assert report.text("decision") == "kept"


def test_an_edit_to_the_file_beats_the_browsers_memory(tickets, report):
    rows = rc.load("run").suspects.row[:3].tolist()
    given = tickets[0].label[rows].tolist()
    report.open().press("d", "k")
    path = report.save()
    pd.read_csv(path).assign(label=given[:2]).to_csv(path, index=False)
    report.run("fit")
    report.open().click("Mend")
    third = report.row
    report.press("d")
    report.save()
    report.run("fit")
    assert standing() == {rows[0]: given[0], rows[1]: given[1], third: ""}


def test_earlier_decisions_can_be_seen_changed_and_withdrawn(tickets, report):
    rows = rc.load("run").suspects.row[:3].tolist()
    report.open().press(*"kkk")
    report.save()
    report.run("fit")
    assert report.open().text("decided-table").count("an earlier round") == 3
    report.click("Earlier rounds")
    assert (report.row, report.text("decision")) == (rows[0], "kept")
    report.press("d", "w")
    report.save()
    report.run("fit")
    assert standing() == {rows[0]: "", rows[2]: tickets[0].label[rows[2]]}


def test_the_next_command_is_at_the_top_and_works_from_anywhere(tickets, report, monkeypatch):
    home = pathlib.Path.cwd()
    report.page.goto((home / "run/report.html").as_uri())
    assert report.is_on_screen("#clean-command") and report.is_on_screen("#keep")
    path = report.save().rename(home / "decisions (1).csv")
    assert "nothing decided" in report.text("message")
    report.name_file(path)
    monkeypatch.chdir(home / "run")
    report.run("clean")
    assert (home / "data_clean.csv").read_bytes() == (home / "data.csv").read_bytes()


def test_the_sample_is_shown_blind_and_its_checks_measure_the_rate(tickets, report):
    table, truth = tickets
    sample = pd.read_csv("run/rows_to_check.csv").row.tolist()
    report.open().press(*"k" * 50)
    assert set(rc.load("run").suspects.row[:50]) & set(sample[:60])
    report.click("Measure")
    assert report.text("progress") == "Random row 1 of 300; 0 decided"
    needed = int(re.search(r"\d+", report.text("needed"))[0])
    for row in sample[:60]:
        assert report.row == row
        assert not re.search("suggest|Score|Similar|kept", report.text("review"))
        report.page.keyboard.type(f"c{truth[row]}\n")
    assert f"about {needed - 60} more" in report.text("needed")
    report.page.select_option("#width", label="5")
    assert int(re.search(r"\d+", report.text("needed"))[0]) > needed
    report.press("ArrowRight", "k")
    assert "go back to random row 61" in report.text("needed")
    report.save()
    report.run("fit")
    low, high = result()["noise_rate_interval"]
    assert result()["measured"]["size"] == 60 and low < (table.label != truth).mean() < high
    assert "measured on 60 random rows" in report.open().text("measured")
    report.click("Measure")
    assert report.row == sample[60]


def test_a_long_row_opens_in_full_and_keeps_its_label_in_view(
    report, quick_fits, command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    truth, names = np.arange(90) % 3, np.array(["card lost", "card stolen", "refund"])
    x = np.random.default_rng(0).normal(size=(90, 50)) + 3 * truth[:, None]
    frame = pd.DataFrame(x).add_prefix("f").assign(label=names[truth])
    frame.insert(0, "text", "many words " * 300 + "the end")
    frame.to_csv("t.csv", index=False)
    command("fit", dataset="t.csv", workdir="run", encoder="none")

    page = report.open().page
    assert "the end" not in report.text("compare") and "f49" not in report.text("compare")
    report.click("Show all 51 columns")
    report.click("Show all")
    assert "the end" in report.text("compare")
    page.get_by_text("f49", exact=True).first.scroll_into_view_if_needed()
    assert all(map(report.is_on_screen, ("#row-name", "#suspect", "#progress", "#keep")))

    page.keyboard.type("ccard\n")
    assert "ambiguous: it fits card lost, card stolen" in report.text("message")
    assert "0 decided" in report.text("progress")
    report.click("card stolen")
    report.click("refund")
    assert pd.read_csv(report.save()).label.tolist() == ["card stolen", "refund"]


def test_a_photograph_can_be_enlarged(report, quick_fits, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(20):
        pixels = np.random.default_rng(number).integers(60, size=(6, 8)) + 150 * (number % 2)
        path = pathlib.Path("photos", "ab"[number % 2], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).resize((800, 600)).save(path)
    command("fit", dataset="photos", workdir="run", encoder="none")

    page = report.open().page
    assert report.is_on_screen("#compare img")
    page.click("#compare img")
    picture = page.locator("#enlarged img")
    assert picture.bounding_box()["height"] > 500
    assert picture.evaluate("image => image.naturalWidth") == 800
    report.press("d", "Escape")
    assert not picture.is_visible() and "0 decided" in report.text("progress")
    report.press("d")
    report.save()
    report.run("clean")
    assert pd.read_csv("photos_corrections.csv").file.str.endswith(".png").tolist() == [True]


def test_a_saved_file_writes_a_drop_and_a_blank_in_it_decides_nothing(tickets, report):
    rows = rc.load("run").suspects.row[:2].tolist()
    report.open().press("d", "d")
    path = report.save()
    assert pd.read_csv(path).label.tolist() == ["<drop>"] * 2
    pd.read_csv(path).assign(label=["<drop>", ""]).to_csv(path, index=False)
    report.run("fit")
    assert standing() == {rows[0]: ""}


def test_an_old_file_or_an_old_page_never_undoes_a_later_decision(tickets, report, command):
    first, second = rc.load("run").suspects.row[:2].tolist()
    given = tickets[0].label
    report.open().press("k")
    report.save()
    report.run("fit")
    pathlib.Path("c.csv").write_text(f"row,label\n{first},<drop>\n")
    command("fit", dataset="data.csv", workdir="run", decisions="c.csv")
    report.press("k")  # The page has not been reloaded, and still holds its first decision.
    report.save()
    report.run("fit")
    report.open().run("fit")
    assert standing() == {first: "", second: given[second]}
    report.click("Earlier rounds")
    report.press("k")  # The same decision, made anew, does count.
    report.save()
    report.run("fit")
    assert standing() == {first: given[first], second: given[second]}


@pytest.mark.parametrize("workdir", ["kept", "deleted"])
def test_unsaved_decisions_outlast_a_sort_and_a_refit(tickets, report, command, workdir):
    table, rows = tickets[0], rc.load("run").suspects.row[:3].tolist()
    report.open().press(*"ddk")
    moved = table.sort_values("f0")
    moved.to_csv("data.csv", index=False)
    pathlib.Path("none.csv").write_text("row,label\n")
    if workdir == "deleted":
        shutil.rmtree("run")
    command("fit", dataset="data.csv", workdir="run", decisions="none.csv")
    assert report.open().text("decided-table").count("not saved yet") == 3
    assert moved.index[pd.read_csv(report.save()).row].tolist() == rows
    report.run("fit")
    decided = {moved.index[row]: label for row, label in standing().items()}
    assert decided == dict(zip(rows, ["", "", table.label[rows[2]]], strict=True))


def test_a_drop_that_version_3_left_in_the_browser_still_counts(
    report, root, quick_fits, command, tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(root / "tests/fixtures/v3", tmp_path / "v3"))
    shutil.move("fit_reviewed", "run")
    memory = json.loads(pathlib.Path("page_memory.json").read_text())
    report.open().page.evaluate("memory => Object.assign(localStorage, memory)", memory)
    unsaved = json.loads(*memory.values())["steps"][-1]["line"]
    flags = {"dataset": "tickets.csv", "ignore": "account", "epochs": 20}
    command("fit", workdir="run", decisions="page_saved.csv", **flags)
    assert unsaved["row"] not in standing()
    report.open().save()
    report.run("fit")
    assert standing()[unsaved["row"]] == "" and list(standing().values()).count("") == 3


def test_a_measurement_is_given_whatever_the_verdict(tickets, report, command):
    table, truth = tickets
    table.assign(hint=(table.label == "billing") + table.f7 / 100).to_csv("data.csv", index=False)
    shutil.rmtree("run")
    command("fit", dataset="data.csv", workdir="run")
    page = report.page
    page.goto(pathlib.Path("run/report.html").absolute().as_uri())
    assert result()["verdict"] == "doubtful" and report.is_on_screen("#advice")
    report.click("Start checking")
    for _ in range(30):
        page.keyboard.type(f"c{truth[report.row]}\n")
    page.reload()
    assert report.text("progress") == "Random row 31 of 300; 30 decided"
    report.save()
    report.run("fit")
    assert f"{result()['estimated_noise_rate']:.1%}" in report.open().text("measured")
    assert result()["verdict"] == "doubtful" and not page.locator("#advice").count()
    assert "measure" not in page.inner_text(".verdict")


def test_a_press_that_slides_off_a_button_leaves_space_to_scroll(tickets, report):
    page = report.open().page
    page.hover("#drop")
    page.mouse.down()
    page.mouse.move(600, 500)
    page.mouse.up()
    before = page.evaluate("scrollY")
    report.press("Space")
    page.wait_for_function(f"() => scrollY > {before}")
    assert "0 decided" in report.text("progress")


def test_a_measurement_outlasts_the_deletion_of_a_dropped_photograph(
    report, quick_fits, command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for number in range(40):
        pixels = np.random.default_rng(number).integers(60, size=(8, 8)) + 150 * (number % 2)
        path = pathlib.Path("photos", "ab"[number % 2], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(path)
    command("fit", dataset="photos", workdir="run", encoder="none")
    report.open().click("Measure")
    report.press("d", *"k" * 29)
    report.save()
    report.run("fit")
    pathlib.Path("photos", pd.read_csv("run/rows_to_check.csv").item[0]).unlink()
    report.open().run("fit")
    assert "measured on 30 random rows" in report.open().text("measured")
    report.click("Measure")
    assert report.text("progress").endswith("of 39; 29 decided")


def test_every_flagged_row_is_listed_even_below_many_that_are_not(
    tickets, report, command, monkeypatch
):
    real = findings.of_training

    def outranked(*arguments):
        found = real(*arguments)
        found.errors.scores[np.flatnonzero(~found.errors.flagged)[:80]] = 1
        return found

    monkeypatch.setattr(findings, "of_training", outranked)
    shutil.rmtree("run")
    command("fit", dataset="data.csv", workdir="run")
    suspects, seen = rc.load("run").suspects, set()
    report.open()
    while report.text("row-name"):
        seen.add(report.row)
        report.press("ArrowRight")
    assert suspects.flagged.sum() > 15 and set(suspects.row[suspects.flagged]) <= seen


def test_thirty_long_class_names_are_on_the_screen_with_the_row(
    report, quick_fits, command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    truth = np.arange(300) % 30
    names = np.array([f"card_payment_was_charged_twice_abroad_{k}" for k in range(30)])
    x = 4 * np.eye(30)[truth] + np.random.default_rng(0).normal(0, 0.3, (300, 30))
    pd.DataFrame(x).add_prefix("f").assign(label=names[truth]).to_csv("t.csv", index=False)
    command("fit", dataset="t.csv", workdir="run")
    page = report.open().page
    assert page.locator("#classes").evaluate("box => box.scrollHeight <= box.clientHeight")
    assert all(map(report.is_on_screen, ("#classes", "#compare tr:nth-child(3)")))
    report.click(names[-1])
    assert "1 decided" in report.text("progress")
