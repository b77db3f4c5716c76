"""What MkDocs needs beyond the pages: the generated reference, the results and the changelog."""

import contextlib
import importlib
import inspect
import io
import pathlib
import re

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from robust_clip.cli import main

ROOT = pathlib.Path(__file__).parents[1]
RESULTS = ("benchmarks/results", "experiments/results")
_PUBLIC_MODULES = "losses links baselines methods noise metrics theory audit"


class FencedExamples(griffe.Extension):
    """Shows a docstring's doctest as code, where Markdown would take it for a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            text = obj.docstring.value
            obj.docstring.value = re.sub(r"(?ms)^>>> .*", r"```pycon\n\g<0>\n```", text)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for folder in RESULTS:
        for path in (ROOT / folder).iterdir():
            files.append(File.generated(config, f"{folder}/{path.name}", abs_src_path=str(path)))
    changes = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "CHANGELOG.md", content=changes))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    # In the repository these lie outside docs/, and in the site inside it.
    for name in (*RESULTS, "CHANGELOG.md"):
        markdown = markdown.replace(f"](../{name}", f"]({name}")
    generate = {"reference.md": _names, "commands.md": _flags}.get(page.file.src_uri)
    return f"{markdown}\n\n{generate()}" if generate else markdown


def _names() -> str:
    parts = []
    for path in ("robust_clip", *(f"robust_clip.{name}" for name in _PUBLIC_MODULES.split())):
        module = importlib.import_module(path)
        parts += [f"## {path}", inspect.getdoc(module) or ""]
        for name in module.__all__:
            if not inspect.ismodule(getattr(module, name)):
                parts.append(f"::: {path}.{name}\n    options:\n      heading_level: 3")
    return "\n\n".join(parts)


def _flags() -> str:
    parts = []
    for name in main.COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
            main.dispatch([name, "--help"])
        parts.append(f"## robust-clip {name}\n\n```text\n{shown.getvalue()}```")
    return "\n\n".join(parts)
