"""The page of a `fit`, on which each suspect can be seen beside similar rows and decided."""

import hashlib

import numpy as np
from scipy import sparse

from robust_clip.data.tables.table import Table
from robust_clip.fit import decisions, next_commands, page_rows, rounds, sample
from robust_clip.fit.findings import Findings
from robust_clip.fit.fitted import Fitted
from robust_clip.fit.inputs import Inputs
from robust_clip.fit.measuring import Measuring
from robust_clip.reports import pages
from robust_clip.runs import storage
from robust_clip.runs.run_directory import Record
from robust_clip.training.objectives import OBJECTIVES

MOST_SUSPECTS, _NEIGHBOURS, _SEARCHED_ROWS = 2000, 3, 30_000
# In one round. They give an interval ten points wide, whatever the rate.
_MOST_CHECKS = 400


def has_media(inputs: Inputs) -> bool:
    """Whether examples are texts or pictures, which should not have two labels."""
    examples = inputs.index.examples
    if isinstance(examples, Table):
        return any(c["type"] in ("text", "picture") for c in inputs.dataset.encoding["columns"])
    return len(examples.shape) != 2


def page(
    inputs: Inputs,
    fitted: Fitted,
    findings: Findings,
    measuring: Measuring,
    description: Record,
    result: Record,
    workdir: storage.Folder,
) -> str:
    """report.html. Its script, review.js, describes the data that it is given."""
    lists = [_suspects(inputs, fitted, findings), _sample(measuring), _earlier(inputs)]
    lists = [one for one in lists if one["entries"]]
    state = description["review"]
    review = _rows(inputs, [entry for one in lists for entry in one["entries"]]) | {
        "keys": [state["key"], description["data"]["before_review"]],
        "round": hashlib.sha256(storage.to_json([str(workdir), state]).encode()).hexdigest()[:12],
        "classes": inputs.dataset.classes,
        "withdrawn": decisions.WITHDRAWN,
        "drop": decisions.DROP,
        "fields": decisions.COLUMNS,
        "earlier": state["decisions"],
        "lists": lists,
    }
    metric = OBJECTIVES[description["config"]["objective"]].metric
    return pages.render(
        "fit.html",
        script="review.js",
        title="Label report",
        metric=metric.replace("_", " ").replace("auc", "AUC"),
        config=description["config"],
        data=description["data"],
        result=result,
        review=review,
        fit_command=next_commands.fit(description, workdir),
        clean_command=next_commands.clean(description, workdir, inputs),
        rewrites_table=next_commands.rewrites_table(inputs),
        decisions_table=rounds.TABLE,
        most_suspects=MOST_SUSPECTS,
        annotators=findings.annotators(),
        ask_again=findings.consensus.ask_again[:20].tolist() if findings.consensus else [],
    )


def _suspects(inputs: Inputs, fitted: Fitted, findings: Findings) -> Record:
    """The flagged rows, and half as many again, to show where the errors thin out."""
    flagged = min(int(findings.errors.flagged.sum()), MOST_SUSPECTS)
    count = int(np.clip(1.5 * flagged, 50, MOST_SUSPECTS))
    # A row of a class that is never flagged can outrank a flagged one, and must not crowd it out.
    room, ranked = {True: flagged, False: count - flagged}, []
    for suspect in findings.to_review():
        if room[suspect["flagged"]]:
            room[suspect["flagged"]] -= 1
            ranked.append(suspect)
        if len(ranked) == count:
            break
    similar = _similar(fitted, inputs.dataset.train.rows, [suspect["row"] for suspect in ranked])
    entries = [
        {
            "row": suspect["row"],
            "suggested": suspect["suggested_label"],
            "score": round(suspect["score"], 3),
            "flagged": suspect["flagged"],
            "similar": near,
        }
        for suspect, near in zip(ranked, similar, strict=True)
    ]
    return {"name": decisions.SUSPECTS, "title": "Mend", "noun": "Suspect", "entries": entries}


def _sample(measuring: Measuring) -> Record:
    """The random sample in its order, with nothing that could lead the reviewer."""
    checked, drawn = measuring.measurement.size, measuring.sample.drawn.rows
    rows = [row for row in drawn[: checked + _MOST_CHECKS].tolist() if row != sample.DELETED]
    checked = int(np.sum(drawn[:checked] != sample.DELETED))
    return {
        "name": measuring.sample.name,
        "title": "Measure",
        "noun": "Random row",
        "entries": [{"row": row} for row in rows],
        "needs": [need | {"rows": checked + need["rows"]} for need in measuring.more_rows()],
    }


def _earlier(inputs: Inputs) -> Record:
    """The rows that were decided in earlier rounds; of very many, the latest."""
    entries = [{"row": row} for row in list(inputs.decisions)[-MOST_SUSPECTS:]]
    return {"name": "earlier", "title": "Earlier rounds", "noun": "Row", "entries": entries}


def _rows(inputs: Inputs, entries: list[Record]) -> Record:
    """All that the page shows of the rows in its lists, and of those beside them."""
    index, classes = inputs.index, inputs.dataset.classes
    listed = sorted({entry["row"] for entry in entries})
    beside = sorted({row for entry in entries for row in entry.get("similar", ())} - set(listed))
    columns, cells, left_out = page_rows.cells(inputs, listed + beside)
    pictures = page_rows.pictures_of(inputs, listed) + page_rows.pictures_of(inputs, beside)
    rows: dict[int, Record] = {
        row: {
            "given": index.labels[row],
            "item": index.items[row],
            "fingerprint": index.fingerprints[row],
            "cells": values,
            "picture": picture,
        }
        for row, values, picture in zip(listed + beside, cells, pictures, strict=True)
    }
    if inputs.votes:
        tally = inputs.votes.tally((len(index), len(classes)))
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
        if terms is not None:
            closeness += (validation.sparse[at] @ terms).toarray()
        nearest = np.argsort(-closeness, axis=1)[:, : _NEIGHBOURS + 1]
        found += rows[pool[nearest]].tolist()
    return [
        [other for other in near if other != row][:_NEIGHBOURS] if rows[place] == row else []
        for row, place, near in zip(suspects, places, found, strict=True)
    ]
