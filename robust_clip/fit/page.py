"""report.html of a `fit`, on which each suspect can be seen beside similar rows and decided.

The page holds three lists of rows to go through, each row's cells and picture, and the commands
that follow a review. templates/review.js describes the data that it is given.
"""

import hashlib
import itertools
import math
import pathlib
import shlex
from collections.abc import Sequence
from typing import NotRequired, TypedDict

import numpy as np
from scipy import sparse

from robust_clip._src.fields import as_text
from robust_clip._src.notes import Caution
from robust_clip.data.pictures import pixels
from robust_clip.data.pictures.files import Pictures
from robust_clip.data.pictures.pixels import upright
from robust_clip.data.tables import packed
from robust_clip.data.tables.table import Table, cell_text
from robust_clip.fit import decisions, rounds, sample
from robust_clip.fit.cross_validation import Fitted
from robust_clip.fit.findings import Findings
from robust_clip.fit.loading import Reviewed
from robust_clip.fit.sample import Measuring, Need
from robust_clip.reports import pages
from robust_clip.runs import formats, storage
from robust_clip.runs.formats import FitDescription, Flags, Result

MOST_SUSPECTS, _NEIGHBOURS, _SEARCHED_ROWS = 2000, 3, 30_000
# In one round. They give an interval ten points wide, whatever the rate.
_MOST_CHECKS = 400
# The page is one file, which a browser must open at once. These keep it to some tens of megabytes.
_MOST_CELLS, _MOST_CHARACTERS, _MOST_PIXELS = 2_000_000, 20_000_000, 100_000_000
_SMALLEST_SIDE, _LARGEST_SIDE = 160, 1000


class _Entry(TypedDict):
    """A row in a list. Only a suspect has more than its number."""

    row: int
    suggested: NotRequired[str]
    score: NotRequired[float]
    flagged: NotRequired[bool]
    similar: NotRequired[list[int]]


class _List(TypedDict):
    """Rows to go through. Only the random sample has `needs`."""

    name: str
    title: str
    noun: str
    entries: list[_Entry]
    needs: NotRequired[list[Need]]


def render(
    reviewed: Reviewed,
    fitted: Fitted,
    findings: Findings,
    measuring: Measuring,
    description: FitDescription,
    result: Result,
    workdir: storage.Folder,
) -> str:
    lists = [_suspects(reviewed, fitted, findings), _sample(measuring), _earlier(reviewed)]
    lists = [one for one in lists if one["entries"]]
    state = description["review"]
    review = _rows(reviewed, [entry for one in lists for entry in one["entries"]]) | {
        "key": state["key"],
        "round": hashlib.sha256(formats.to_json([str(workdir), state]).encode()).hexdigest()[:12],
        "classes": reviewed.dataset.classes,
        "withdrawn": decisions.WITHDRAWN,
        "drop": decisions.DROP,
        "fields": decisions.COLUMNS,
        "earlier": state["decisions"],
        "lists": lists,
    }
    metric = fitted.validation.target.metric
    return pages.render(
        "fit.html",
        script="review.js",
        package="robust_clip.fit",
        title="Label report",
        metric=metric.replace("_", " ").replace("auc", "AUC"),
        config=description["config"],
        data=description["data"],
        result=result,
        columns=reviewed.dataset.featuriser.columns,
        notes=[note for note in reviewed.dataset.notes if not isinstance(note, Caution)],
        review=review,
        fit_command=_fit_command(description, workdir),
        clean_command=_clean_command(description, workdir, reviewed),
        rewrites_table=_rewrites_table(reviewed),
        decisions_table=rounds.TABLE,
        most_suspects=MOST_SUSPECTS,
        annotators=findings.annotators(),
        ask_again=findings.consensus.ask_again[:20].tolist() if findings.consensus else [],
    )


def _suspects(reviewed: Reviewed, fitted: Fitted, findings: Findings) -> _List:
    """The flagged rows, and half as many again, to show where the errors thin out."""
    flagged = min(int(findings.errors.flagged.sum()), MOST_SUSPECTS)
    count = int(np.clip(1.5 * flagged, 50, MOST_SUSPECTS))
    # A row of a class that is never flagged can outrank a flagged one, and must not crowd it out.
    room, ranked = {True: flagged, False: count - flagged}, []
    for suspect in findings.to_review():
        if room[suspect.flagged]:
            room[suspect.flagged] -= 1
            ranked.append(suspect)
        if len(ranked) == count:
            break
    similar = _similar(fitted, reviewed.dataset.train.rows, [suspect.row for suspect in ranked])
    entries: list[_Entry] = [
        {
            "row": suspect.row,
            "suggested": suspect.suggested_label,
            "score": round(suspect.score, 3),
            "flagged": suspect.flagged,
            "similar": near,
        }
        for suspect, near in zip(ranked, similar, strict=True)
    ]
    return {"name": decisions.SUSPECTS, "title": "Mend", "noun": "Suspect", "entries": entries}


def _sample(measuring: Measuring) -> _List:
    """The random sample in its order, with nothing that could lead the reviewer."""
    checked, drawn = measuring.measurement.size, measuring.sample.drawn.rows
    rows = [row for row in drawn[: checked + _MOST_CHECKS].tolist() if row != sample.DELETED]
    checked = int(np.sum(drawn[:checked] != sample.DELETED))
    return {
        "name": measuring.sample.name,
        "title": "Measure",
        "noun": "Random row",
        "entries": [{"row": row} for row in rows],
        "needs": [
            Need(width=need["width"], rows=checked + need["rows"]) for need in measuring.more_rows()
        ],
    }


def _earlier(reviewed: Reviewed) -> _List:
    """The rows that were decided in earlier rounds; of very many, the latest."""
    entries = [_Entry(row=row) for row in list(reviewed.decisions)[-MOST_SUSPECTS:]]
    return {"name": "earlier", "title": "Earlier rounds", "noun": "Row", "entries": entries}


def _rows(reviewed: Reviewed, entries: list[_Entry]) -> dict[str, object]:
    """All that the page shows of the rows in its lists, and of those beside them."""
    index, classes = reviewed.index, reviewed.dataset.classes
    listed = sorted({entry["row"] for entry in entries})
    beside = sorted({row for entry in entries for row in entry.get("similar", ())} - set(listed))
    columns, cells, left_out = _cells(reviewed, listed + beside)
    urls = _pictures(reviewed, listed) + _pictures(reviewed, beside)
    rows: dict[int, dict[str, object]] = {
        row: {
            "given": index.labels[row],
            "item": index.items[row],
            "fingerprint": index.fingerprints[row],
            "cells": values,
            "picture": picture,
        }
        for row, values, picture in zip(listed + beside, cells, urls, strict=True)
    }
    if reviewed.votes:
        tally = reviewed.votes.tally((len(index), len(classes)))
        for row in listed:
            rows[row]["votes"] = [[classes[c], int(tally[row, c])] for c in tally[row].nonzero()[0]]
    return {"rows": rows, "columns": columns, "left_out": left_out, "named": index.shows_ids}


def _similar(fitted: Fitted, rows: np.ndarray, suspects: list[int]) -> list[list[int]]:
    """For each suspect that was trained on, the nearest other rows."""
    validation = fitted.validation
    size = max(1, int(np.prod(validation.split.example_shape)))
    most = min(_SEARCHED_ROWS, 2**25 // size)
    pool = np.arange(0, len(rows), 1 + len(rows) // most)
    places = rows.searchsorted(suspects).clip(max=len(rows) - 1)

    def vectors(at: np.ndarray) -> np.ndarray:
        x = validation.scaling.on_host(validation.split.features(at).astype(np.float32))
        return x.reshape(len(at), -1) / np.float32(size**0.5)

    others, found = vectors(pool), []
    terms = None if validation.sparse is None else sparse.csr_matrix(validation.sparse[pool].T)
    for at in np.array_split(places, 1 + len(places) // 256):
        closeness = (
            2 * vectors(at) @ others.T - np.square(others).sum(1)
            if at.size
            else np.zeros((0, len(pool)))
        )
        if validation.sparse is not None:
            closeness += (validation.sparse[at] @ terms).toarray()
        nearest = np.argsort(-closeness, axis=1)[:, : _NEIGHBOURS + 1]
        found += rows[pool[nearest]].tolist()
    return [
        [other for other in near if other != row][:_NEIGHBOURS] if rows[place] == row else []
        for row, place, near in zip(suspects, places, found, strict=True)
    ]


def _cells(reviewed: Reviewed, rows: Sequence[int]) -> tuple[list[str], list[list[str]], int]:
    """The headings, with free text first; each row's values; and how many columns did not fit."""
    examples, featuriser = reviewed.index.examples, reviewed.dataset.featuriser
    if not rows or isinstance(examples, Pictures) or len(examples.shape) != 2:
        return [], [[] for _ in rows], 0
    most = _MOST_CELLS // len(rows)
    if not isinstance(examples, Table):
        x = examples[np.array(rows)][:, :most]
        headings = [f"feature {place}" for place in range(x.shape[1])]
        values = [[f"{value:.4g}" for value in row] for row in x.tolist()]
        return headings, values, examples.shape[1] - len(headings)
    texts = set(featuriser.names("text"))
    unseen = (reviewed.index.id_column, *reviewed.index.hidden)
    names = [name for name in examples.columns if name not in unseen]
    names.sort(key=lambda name: name not in texts)
    columns = [examples.columns[name].iloc[list(rows)].tolist() for name in names[:most]]
    values = [[cell_text(column[place]) for column in columns] for place in range(len(rows))]
    return names[:most], _within_budget(values), len(names[most:])


def _pictures(reviewed: Reviewed, rows: Sequence[int]) -> list[str | None]:
    """Each row's picture as a data URL. The fewer the rows, the larger their pictures."""
    examples, featuriser = reviewed.index.examples, reviewed.dataset.featuriser
    side = int(np.clip(math.sqrt(_MOST_PIXELS / max(1, len(rows))), _SMALLEST_SIDE, _LARGEST_SIDE))

    def of_file(file: pathlib.Path) -> str:
        return pixels.with_image(
            file,
            lambda image: pages.inline_picture(upright(image, side, featuriser.deep), side),
        )

    if isinstance(examples, Pictures):
        return [of_file(examples.files[row]) for row in rows]
    if isinstance(examples, Table):
        files = featuriser.picture_files(examples)
        return [of_file(file) if files and (file := files[row]) else None for row in rows]
    if len(examples.shape) == 4 and rows:
        return [pages.inline_pixels(pixels, side) for pixels in examples[np.array(rows)]]
    return [None] * len(rows)


def _within_budget(values: list[list[str]]) -> list[list[str]]:
    """If the texts are too much for a page, the longest are cut, and say so."""
    lengths = np.array([len(text) for row in values for text in row], int)
    limit = int(lengths.max(initial=0))
    while np.minimum(lengths, limit).sum() > _MOST_CHARACTERS and limit > 1000:
        limit = max(1000, limit // 2)

    def cut(text: str) -> str:
        rest = len(text) - limit
        return text if rest <= 0 else f"{text[:limit]}… [the file has {rest:,} more characters]"

    return [list(map(cut, row)) for row in values]


def _fit_command(description: FitDescription, workdir: storage.Folder) -> str:
    """Its paths are absolute, so it works from any folder."""
    settings = {**description["config"], **description["paths"], "decisions": None}
    return _command("fit", settings | {"workdir": str(workdir)})


def _clean_command(description: FitDescription, workdir: storage.Folder, reviewed: Reviewed) -> str:
    """Its output is a free name beside the data."""
    source = pathlib.Path(description["paths"].get("dataset", "labels")).absolute()
    if not _rewrites_table(reviewed):
        stem, ending = f"{source.stem}_corrections", ".csv"
    else:
        endings = source.suffixes[-2:] if source.suffix in packed.SUFFIXES else source.suffixes[-1:]
        ending = ".parquet" if source.is_dir() else "".join(endings)
        stem = f"{source.name.removesuffix(ending)}_clean"
    numbers = itertools.chain([""], itertools.count(2))
    outputs = (source.parent / f"{stem}{number}{ending}" for number in numbers)
    output = next(output for output in outputs if not output.exists())
    return _command("clean", {"workdir": str(workdir), "output": str(output)})


def _rewrites_table(reviewed: Reviewed) -> bool:
    """Whether `clean` writes the data again, and not only a table of corrections."""
    return isinstance(reviewed.index.examples, Table) and not reviewed.votes


def _command(name: str, settings: Flags) -> str:
    words = ["robust-clip", name]
    for flag, value in settings.items():
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no{flag}")
        elif value not in (None, ()):
            words.append(f"--{flag}={shlex.quote(as_text(value))}")
    return " ".join(words)
