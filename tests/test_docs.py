"""Runs the examples in the README and docs.

A `python` block is run, and so is a `bash` block. A `console` block needs a download, a cluster or
hours, so only its flags are checked.
"""

import json
import pathlib
import re
import runpy
import shlex
import sys

import pytest

from robust_clip.cli.main import dispatch
from robust_clip.experiment import flag_files

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)
    return [(language, code) for language, code in found if language in languages]


def commands(code):
    lines = code.replace("\\\n", " ").splitlines()
    return [
        words for line in lines if (words := shlex.split(line.removeprefix("$ "), comments=True))
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python", "bash")], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    names = {"__name__": "__main__"}
    for language, code in blocks(page, "python", "bash"):
        if file := re.match(r"# (\w+)\.py\n", code):
            (tmp_path / f"{file[1]}.py").write_text(code)
            monkeypatch.delitem(sys.modules, file[1], raising=False)
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        for program, *arguments in commands(code) if language == "bash" else ():
            assert program == "robust-clip" and not dispatch(arguments)


def test_longer_commands_have_valid_flags(monkeypatch):
    class Parsed(Exception):
        pass

    def parse(settings, arguments, real=flag_files.parse):
        real(settings, arguments)
        raise Parsed

    monkeypatch.chdir(ROOT)
    for scripts in ("benchmarks", "experiments", "launch"):
        monkeypatch.syspath_prepend(ROOT / scripts)
    monkeypatch.setattr(flag_files, "parse", parse)
    found = [
        words for page in PAGES for _, code in blocks(page, "console") for words in commands(code)
    ]
    ours = [
        words
        for words in found
        if words[0] == "robust-clip" or (words[1:2] and words[1].endswith(".py"))
    ]
    assert len(ours) > 10
    for program, first, *rest in ours:
        with pytest.raises(Parsed):
            dispatch([first, *rest]) if program == "robust-clip" else runpy.run_path(first)["main"](
                rest
            )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_source_files_exist(page):
    folders = "robust_clip|benchmarks|experiments|launch|tests"
    for path in re.findall(rf"`((?:{folders})/[\w/]+\.py)`", page.read_text("utf-8")):
        assert (ROOT / path).exists()


def test_the_notebook_has_its_pages_code_and_its_plots():
    page = ROOT / "docs/tutorials/own_loop.md"
    cells = json.loads(page.with_suffix(".ipynb").read_text())["cells"]
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    assert ["".join(cell["source"]) + "\n" for cell in code] == [
        c for _, c in blocks(page, "python")
    ]
    assert sum("image/png" in out.get("data", ()) for cell in code for out in cell["outputs"]) == 2
