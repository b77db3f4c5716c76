"""Builds the manual into build/manual, and fails on any warning.

Zensical reads one folder and runs no code of ours. So this script first gathers the pages, the
changelog and the results in build/pages, and adds the two generated references.
"""

import contextlib
import importlib
import inspect
import io
import logging
import logging.handlers
import pathlib
import re
import shutil
import sys

import griffe
import zensical.main

from robust_clip.cli import main

ROOT = pathlib.Path(__file__).parents[1]
CONFIG = ROOT / "zensical.toml"
PAGES = ROOT / "build/pages"  # The docs_dir of that file.
RESULTS = ("benchmarks/results", "experiments/results")
PUBLIC_MODULES = ("losses", "links", "baselines", "methods", "noise", "metrics", "theory", "audit")


class FencedExamples(griffe.Extension):
    """Shows a docstring's doctest as code, where Markdown would take it for a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            text = obj.docstring.value
            obj.docstring.value = re.sub(r"(?ms)^>>> .*", r"```pycon\n\g<0>\n```", text)


def python_reference() -> str:
    parts = []
    for path in ("robust_clip", *(f"robust_clip.{name}" for name in PUBLIC_MODULES)):
        module = importlib.import_module(path)
        parts += [f"## {path}", inspect.getdoc(module) or ""]
        for name in module.__all__:
            if not inspect.ismodule(getattr(module, name)):
                parts.append(f"::: {path}.{name}\n    options:\n      heading_level: 3")
    return "\n\n".join(parts)


def command_reference() -> str:
    parts = []
    for name in main.COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
            main.dispatch([name, "--help"])
        parts.append(f"## robust-clip {name}\n\n```text\n{shown.getvalue()}```")
    return "\n\n".join(parts)


def gather_pages() -> None:
    shutil.rmtree(PAGES, ignore_errors=True)
    shutil.copytree(ROOT / "docs", PAGES, ignore=shutil.ignore_patterns("*.py", "__pycache__"))
    shutil.copy(ROOT / "CHANGELOG.md", PAGES)
    for folder in RESULTS:
        shutil.copytree(ROOT / folder, PAGES / folder)

    generated = {"reference.md": python_reference(), "commands.md": command_reference()}
    for page in PAGES.glob("*.md"):
        # Links are written for the repository, whose changelog and results are outside docs/.
        text = page.read_text(encoding="utf-8").replace("](../", "](").replace("](docs/", "](")
        page.write_text(f"{text}\n{generated.get(page.name, '')}", encoding="utf-8")


def check_pages() -> None:
    """Checks what Zensical does not: the navigation, and links to files that are not pages."""
    config = CONFIG.read_text(encoding="utf-8")
    for page in PAGES.rglob("*.md"):
        name = page.relative_to(PAGES).as_posix()
        if f'"{name}"' not in config:
            sys.exit(f"{name} is not in the nav of {CONFIG.name}.")
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            if not (page.parent / link).exists():
                sys.exit(f"{name} links to {link}, which is not in the site.")


def build_site() -> None:
    # Zensical's strict mode covers links, but not what mkdocstrings logs about a docstring.
    warnings = logging.handlers.BufferingHandler(capacity=sys.maxsize)
    warnings.setLevel(logging.WARNING)
    logging.getLogger().addHandler(warnings)
    arguments = ["build", "--strict", "--clean", f"--config-file={CONFIG}"]
    zensical.main.cli(arguments, standalone_mode=False)
    if warnings.buffer:
        sys.exit("\n".join(record.getMessage() for record in warnings.buffer))


if __name__ == "__main__":
    gather_pages()
    check_pages()
    build_site()
