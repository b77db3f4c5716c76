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
    "\r": " ",
}


class Bold(str):
    """A cell to be set in bold, where the format can."""


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    """A cell that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\r\n").writerows(map(inert, row) for row in rows)
    return text.getvalue()


def as_markdown(rows: Sequence[Sequence[str]]) -> str:
    from tabulate import tabulate  # noqa: PLC0415 - only reports need it.

    header, *body = ([markdown_text(cell) for cell in row] for row in rows)
    return tabulate(body, header, "github", stralign=None, disable_numparse=True) + "\n"


def markdown_text(text: str) -> str:
    # An underscore inside a word is not markup, and flag names are full of them.
    escaped = re.sub(
        r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split())
    )
    return f"**{escaped}**" if isinstance(text, Bold) else escaped


def as_latex(rows: Sequence[Sequence[str]], header_rows: int = 1) -> str:
    """A tabular with the rules of the booktabs package."""

    def text(cell: str) -> str:
        escaped = "".join(_LATEX.get(c, c) for c in cell)
        return rf"\textbf{{{escaped}}}" if isinstance(cell, Bold) else escaped

    lines = [" & ".join(map(text, row)) + r" \\" for row in rows]
    begin, end = rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}", r"\end{tabular}"
    header, body = lines[:header_rows], lines[header_rows:]
    return "\n".join([begin, r"\toprule", *header, r"\midrule", *body, r"\bottomrule", end, ""])


def uninert(cell: str) -> str:
    """The text that `as_csv` wrote as this cell."""
    return cell[1:] if inert(cell[1:]) == cell else cell


def inert(cell: object) -> object:
    """The cell as `as_csv` writes it."""
    risky = isinstance(cell, str) and re.match(r"[\t\r]|\s*[=+\-@]", cell)
    return f"'{cell}" if risky and not _NUMBER.fullmatch(str(cell)) else cell
