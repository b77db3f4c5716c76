"""Tables as CSV, Markdown and LaTeX. In each, users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_LATEX = {c: "\\" + c for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "†": r"$\dagger$",
    "±": r"$\pm$",
    "\n": " ",
}


class Bold(str):
    """A cell to be set in bold, where the format can."""


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    """A cell that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\r\n").writerows(map(inert, row) for row in rows)
    return text.getvalue()


def as_markdown(rows: Sequence[Sequence[str]]) -> str:
    def line(row: Sequence[str]) -> str:
        # An underscore inside a word is not markup, and flag names are full of them.
        cells = (re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", c) for c in row)
        texts = (" ".join(cell.split()) for cell in cells)
        marked = (f"**{t}**" if isinstance(c, Bold) else t for c, t in zip(row, texts, strict=True))
        return "| " + " | ".join(marked) + " |\n"

    return line(rows[0]) + "|" + "---|" * len(rows[0]) + "\n" + "".join(map(line, rows[1:]))


def as_latex(rows: Sequence[Sequence[str]]) -> str:
    """A tabular that needs no package."""

    def text(cell: str) -> str:
        escaped = "".join(_LATEX.get(c, c) for c in cell)
        return rf"\textbf{{{escaped}}}" if isinstance(cell, Bold) else escaped

    header, *body = (" & ".join(map(text, row)) + r" \\" for row in rows)
    begin = r"\begin{tabular}{" + "l" * len(rows[0]) + "}"
    return "\n".join([begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}", ""])


def inert(cell: object) -> object:
    """The cell as `as_csv` writes it."""
    risky = isinstance(cell, str) and re.match(r"[\t\r]|\s*[=+\-@]", cell)
    return f"'{cell}" if risky and not _NUMBER.fullmatch(str(cell)) else cell
