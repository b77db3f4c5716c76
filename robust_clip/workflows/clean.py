"""The `clean` command's work: the user's own table again, with only its labels changed."""

import csv
import io
import os
import pathlib
import tempfile

import numpy as np

from robust_clip._errors import InputError
from robust_clip.audit.label_errors import OK
from robust_clip.data import decisions, relabelling, sources, table_files
from robust_clip.data.hints import Hints
from robust_clip.data.labels import UNLABELLED
from robust_clip.data.table import as_texts, to_dataset
from robust_clip.runs import storage
from robust_clip.runs.run_directory import RunDirectory
from robust_clip.workflows import exports


def clean(
    workdir: str, output: str, source: str | None, decided: str | None, use_flags: bool | None
) -> list[str]:
    """Writes the table, and returns what was done in sentences."""
    directory, target = RunDirectory(storage.as_folder(workdir)), storage.as_folder(output)
    stored, result = directory.description(), directory.result()
    if not stored or stored.get("command") != "fit" or not result:
        raise InputError(f"{directory.path} holds no finished fit.")
    if target.exists():
        raise InputError(
            f"--output={output} exists, and `clean` replaces nothing. Name a new file."
        )
    settings, classes = stored["config"], stored["data"]["classes"]
    if stored["data"]["encoding"].get("kind") != "table" or "annotators.csv" in result.get(
        "files", ()
    ):
        raise InputError(
            "`clean` rewrites a table that has one column of labels. For this data, take the "
            f"labels from suggested_label in {directory.path / 'suspects.csv'}."
        )
    path, hints = sources.existing(source or settings["dataset"]), Hints.of(settings)
    table = table_files.open_table(path, [settings["label"] or "label"], hints)
    dataset = to_dataset(table, settings["label"] or table.usual_label)
    column, given = dataset.encoding["label"], np.full(len(table), UNLABELLED)
    given[dataset.train.rows] = dataset.train.labels
    suspects = list(
        csv.DictReader(io.StringIO((directory.path / "suspects.csv").read_text("utf-8-sig")))
    )
    written = [str(exports.inert(name)) for name in classes] + [""]
    ids = result.get("id_column") in table.columns and as_texts(table.columns[result["id_column"]])
    try:
        by_row = sorted(suspects, key=lambda row: int(row["row"]))
        same = [row["given_label"] for row in by_row] == [written[label] for label in given]
        same &= ids is False or [list(row.values())[5] for row in by_row] == list(
            map(exports.inert, ids)
        )
        flagged = {
            int(r["row"]): written.index(r["suggested_label"])
            for r in suspects
            if r["flagged"].lower() == "true"
        }
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{directory.path / 'suspects.csv'} is damaged ({error}).") from error
    if not same or list(dataset.classes) != classes:
        raise InputError(
            f"The rows of {path} are not those in {directory.path / 'suspects.csv'}. Fit it again."
        )

    reviewed = {
        r["row"]: classes.index(r["label"]) if r["label"] else UNLABELLED
        for r in result.get("decisions", ())
    }
    reviewed |= decisions.read(decided, given, classes, hints.encoding) if decided else {}
    flagged = {row: label for row, label in flagged.items() if row not in reviewed}
    trusted = result.get("verdict", OK) == OK if use_flags is None else use_flags
    changes = {
        r: label
        for r, label in ((flagged if trusted else {}) | reviewed).items()
        if label != given[r]
    }
    # A class is written as the file already writes it, by copying one of its cells.
    texts = as_texts(table.columns[column]).to_numpy(object)
    models: dict[int, int | None] = {UNLABELLED: None}
    for label in set(changes.values()) - {UNLABELLED}:
        rows = np.flatnonzero(given == label)
        _, first, counts = np.unique(texts[rows], return_index=True, return_counts=True)
        models[label] = int(rows[first[counts.argmax()]])
    copies = {row: models[label] for row, label in changes.items()}
    content = relabelling.rewrite(path, table, column, copies, hints, target.suffix)
    _verify(
        content,
        path,
        table,
        column,
        {r: "" if m is None else texts[m] for r, m in copies.items()},
        hints,
    )
    storage.write(target, content)

    blanked = list(changes.values()).count(UNLABELLED)
    by_reviewer = sum(row in reviewed for row in changes) - blanked
    said = [
        f"Labels changed: {by_reviewer:,} as reviewed, and {len(flagged) * trusted:,} as flagged."
    ]
    said += [f"Dropped rows, which keep their place and lose their label: {blanked:,}."] * bool(
        blanked
    )
    if flagged and not trusted and use_flags is None:
        said.append(
            f"The verdict was {result['verdict']}, so {len(flagged):,} flagged labels stay. "
            "--flagged changes them."
        )
    return [*said, f"The table is in {output}"]


def _verify(
    content: bytes,
    path: pathlib.Path,
    table: table_files.Table,
    column: str,
    texts: dict[int, str],
    hints: Hints,
) -> None:
    """Reads the new table back, and refuses if anything but these labels has changed."""
    with tempfile.TemporaryDirectory() as folder:
        copy = pathlib.Path(folder, "table")
        copy.write_bytes(content)
        again = table_files.open_table(copy, [column], hints)
    for name, cells in table.columns.items():
        expected = as_texts(cells).tolist()
        for row, text in texts.items() if name == column else ():
            expected[row] = text
        if name not in again.columns or as_texts(again.columns[name]).tolist() != expected:
            raise InputError(
                f"{os.fspath(path)} cannot be written back with only its labels changed: column "
                f"{name!r} would differ, as it does if it holds formulas. Save its values as CSV."
            )
