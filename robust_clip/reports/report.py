"""Turns a folder of runs into one HTML page, and tables in three formats."""

import dataclasses
import logging
import math
import os
from collections.abc import Mapping, Sequence

from robust_clip._src.errors import InputError
from robust_clip._src.settings import COUNT, as_text
from robust_clip.reports import (
    comparison,
    exports,
    naming,
    pages,
    plots,
    significance,
    summary,
    tuning,
)
from robust_clip.reports.summary import Entry, Group
from robust_clip.runs import ownership, storage
from robust_clip.runs.access import ANYONE, Access
from robust_clip.runs.run_directory import Record, RunDirectory

_log = logging.getLogger(__name__)
_MOST_CLASSES = 30


@dataclasses.dataclass(frozen=True)
class Table:
    """A table as the Markdown and LaTeX files give it."""

    title: str
    rows: list[list[str]]
    caption: str
    header_rows: int = 1

    def markdown(self) -> str:
        title, caption = map(exports.markdown_text, (self.title, self.caption))
        return f"## {title}\n\n{exports.as_markdown(self.rows)}\n{caption}\n"

    def latex(self) -> str:
        comment = " ".join(f"{self.title}. {self.caption}".split())
        return f"% {comment}\n{exports.as_latex(self.rows, self.header_rows)}"


def report(
    workdir: str | os.PathLike[str], names: Mapping[str, str] | None = None, last_epochs: int = 1
) -> list[storage.Folder]:
    """Writes the page and tables into the folder, and returns their paths."""
    folder = storage.as_folder(workdir)
    if (RunDirectory(folder).description() or {}).get("command") == "fit":
        if not RunDirectory(folder).result():
            raise InputError(f"The fit in {folder} has not finished. Run its command again.")
        return [folder / "report.html"]  # `fit` wrote it, while it had the pictures at hand.
    entries = summary.read(folder)
    if not entries:
        raise InputError(f"{folder} holds no run. Give the --workdir of a train or sweep command.")
    stored = (RunDirectory(path).description() for path in (folder, *summary.folders_below(folder)))
    skipped = [reason for found in stored for reason in (found or {}).get("skipped", ())]
    return write(folder, entries, list(dict.fromkeys(skipped)), names, last_epochs)


def write(
    folder: storage.Folder,
    entries: Sequence[Entry],
    skipped: list[str],
    names: Mapping[str, str] | None = None,
    last_epochs: int = 1,
    access: Access = ANYONE,
) -> list[storage.Folder]:
    """Writes the four files of a report, or none of them.

    Args:
      folder: Receives the files.
      entries: Every run, including those that tuning will drop.
      skipped: Why any combinations were not run.
      names: New names for rows and columns of the paper's table, by their present names.
      last_epochs: Each run's test metrics are their mean over this many final epochs.
      access: Who may read the data of any runs that have no workdir.
    """
    names, last_epochs = names or {}, COUNT.read("last_epochs", as_text(last_epochs))
    entries = [dataclasses.replace(entry, last_epochs=last_epochs) for entry in entries]
    selection = tuning.select(entries)
    groups = summary.groups(selection.entries)
    naming.check(names, groups)
    warnings = [*selection.warnings, *_too_few_epochs(selection.entries, last_epochs)]
    warnings += comparison.unequal_help(selection.entries)
    for warning in warnings:
        _log.warning("Warning: %s", warning)
    tables = _tables(selection, groups, names, last_epochs)
    with pages.style():
        figures = [
            (heading, caption, pages.inline_figure(figure))
            for heading, caption, figure in plots.figures(selection.entries, names)
        ]
    rows = numbers(entries, names)
    remarks = [" ".join(f"Warning: {warning}".split()) for warning in warnings]
    files = {
        "report.html": pages.render(
            "runs.html",
            title=f"Runs in {folder.name}",
            tables=tables,
            is_bold=lambda cell: isinstance(cell, exports.Bold),
            warnings=warnings,
            recalls=_recalls(groups),
            skipped=skipped,
            figures=figures,
            **_about_the_runs(entries),
        ),
        "report.md": "\n".join(
            [*(f"{exports.markdown_text(r)}\n" for r in remarks), *map(Table.markdown, tables)]
        ),
        "report.csv": exports.as_csv([list(rows[0]), *(map(_cell, row.values()) for row in rows)]),
        "report.tex": "\n".join(
            [
                r"% Needs \usepackage{booktabs}.",
                *(f"% {r}" for r in remarks),
                *map(Table.latex, tables),
            ]
        ),
    }
    for directory in filter(None, (RunDirectory(folder), *(entry.directory for entry in entries))):
        access |= directory.access
    ownership.write(folder, files, access)
    return [folder / name for name in files]


def numbers(entries: Sequence[Entry], names: Mapping[str, str] | None = None) -> list[Record]:
    """The tables again, as unrounded fractions in columns of their own."""
    selection, rows = tuning.select(entries), []
    groups, shown = summary.groups(selection.entries), summary.metrics_shown(selection.entries)
    papers, defaults = list(comparison.comparisons(groups)), summary.other_differences(groups)
    tested = {i: p for paper in papers for i, p in paper.p_values.items()}
    corrected = {i: p for paper in papers for i, p in paper.corrected.items()}
    chosen = {(str(c.group.settings), c.flag): c.by_seed.values() for c in selection.choices}
    for index, group in enumerate(groups):
        done, failed = (sum(e.status == s for e in group.entries) for s in ("finished", "failed"))
        rows.append(
            {
                **group.settings,
                **group.statistics(shown),
                "finished": done,
                "failed": failed,
                "unfinished": len(group.entries) - done - failed,
                "realized_noise_rate": comparison.realised_noise(group.entries),
                "p_against_best": tested.get(index, math.nan),
                "p_holm": corrected.get(index, math.nan),
                **{f"{m}_ci95": significance.half_interval(group.values(m)) for m in shown},
                "name": (names or {}).get(naming.method(group), naming.method(group)),
                **{
                    f"{flag}_chosen": " ".join(
                        map(summary.setting_text, chosen.get((str(group.settings), flag), ()))
                    )
                    for _, flag in chosen
                },
                **defaults[index],
            }
        )
    return rows


def _tables(
    selection: tuning.Selection, groups: Sequence[Group], names: Mapping[str, str], last_epochs: int
) -> list[Table]:
    when = (
        "at its last step" if last_epochs == 1 else f"the mean over its last {last_epochs} epochs"
    )
    scored = f"A run's test score is {when}."
    tables = [
        Table(paper.title, paper.rows, f"{scored} {comparison.CAPTION}", header_rows=2)
        for paper in comparison.comparisons(groups, names)
    ]
    if selection.choices:
        tables.append(Table("What tuning chose", selection.table(), tuning.CAPTION))
    caption = f"{scored} Each cell is the mean ± its standard error over the seeds that finished."
    if {"data", "labels"} & set(groups[0].settings):
        caption += (
            " Files of one name had different contents, so the column data or labels keeps them "
            "apart by a hash."
        )
    tables.append(Table("Results", summary.table(selection.entries), caption))
    if (defaults := summary.other_differences(groups))[0]:
        rows = [["Row", *defaults[0]]]
        for group, found in zip(groups, defaults, strict=True):
            method = names.get(naming.method(group), naming.method(group))
            title = "; ".join(filter(None, (method, naming.data(group))))
            if (row := [title, *map(summary.setting_text, found.values())]) not in rows:
                rows.append(row)
        caption = "These were left at their defaults, which depend on the other settings."
        tables.append(Table("Other settings that differ", rows, caption))
    return tables


def _about_the_runs(entries: Sequence[Entry]) -> Record:
    """What the page says of all the runs, whether or not tuning kept them."""
    counted = [entry for group in summary.groups(entries) for entry in group.entries]
    first = next((e.directory for e in counted if e.status in ("finished", "unfinished")), None)
    return {
        "count": len(counted),
        "repeats": len(entries) - len(counted),
        "run_warnings": [(e.name, text) for e in counted for text in e.result.get("warnings", ())],
        "others": [(e.name, e.status, _detail(e)) for e in counted if e.status != "finished"],
        "shared": [
            f"--{name}={as_text(value)}"
            for name, value in entries[0].config.items()
            if value is not None and all(entry.config.get(name) == value for entry in entries)
        ],
        "notes": (first.description() or {})["data"]["notes"] if first else [],
    }


def _too_few_epochs(entries: Sequence[Entry], last_epochs: int) -> list[str]:
    counts = [len(entry.last_evaluations()) for entry in entries if entry.status == "finished"]
    short = [count for count in counts if count < last_epochs]
    if last_epochs == 1 or not short:
        return []
    return [
        f"{len(short)} of the {len(counts)} runs were scored at fewer than {last_epochs} of their "
        f"last {last_epochs} epochs, and their means are over as few as {min(short)}. See --epochs "
        "and --eval_every."
    ]


def _cell(value: object) -> str:
    return "" if value is None or value != value else as_text(value)


def _recalls(groups: Sequence[Group]) -> list[list[str]]:
    """Each group's mean recall of each class, or with many classes, of those that fare worst."""
    means = []
    for group in groups:
        found = [entry.result.get("test_recall", {}) for entry in group.entries]
        names = dict.fromkeys(name for recall in found for name in recall)
        values = {name: [r[name] for r in found if r.get(name) is not None] for name in names}
        means.append({name: sum(v) / len(v) for name, v in values.items() if v})
    classes = list(dict.fromkeys(name for mean in means for name in mean))
    worst = sorted(classes, key=lambda name: min(mean.get(name, 1) for mean in means))
    classes = [name for name in classes if name in worst[:_MOST_CLASSES]]
    rows = [
        [*map(summary.setting_text, group.settings.values())]
        + [f"{100 * mean[name]:.0f}" if name in mean else "-" for name in classes]
        for group, mean in zip(groups, means, strict=True)
    ]
    return [[*groups[0].settings, *classes], *rows] if classes else []


def _detail(entry: Entry) -> str:
    if entry.status == "unfinished" and entry.history:
        return f"Reached epoch {entry.history[-1]['epoch']} of {entry.config['epochs']}."
    return entry.outcome[2]
