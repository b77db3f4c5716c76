"""Turns a folder of runs into one HTML page, and tables in three formats."""

import dataclasses
import math
import os
from collections.abc import Sequence
from numbers import Integral

from robust_clip._src.errors import InputError
from robust_clip._src.fields import as_text
from robust_clip._src.notes import Caution, log_notes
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
from robust_clip.reports.naming import Names
from robust_clip.reports.summary import Entry, Group
from robust_clip.runs import storage
from robust_clip.runs.access import ANYONE, Access
from robust_clip.runs.formats import Flags
from robust_clip.runs.run_directory import RunDirectory

_MOST_CLASSES = 30

FILES = ("report.html", "report.md", "report.csv", "report.tex")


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
    workdir: str | os.PathLike[str], names: Names | None = None, last_epochs: int = 1
) -> list[storage.Folder]:
    """Writes the page and tables into the folder, and returns their paths."""
    folder = storage.as_folder(workdir)
    stored = RunDirectory(folder).description()
    if stored and stored["command"] == "fit":
        if not RunDirectory(folder).result():
            raise InputError(f"The fit in {folder} has not finished. Run its command again.")
        return [folder / "report.html"]  # `fit` wrote it, while it had the pictures at hand.
    entries = summary.read(folder)
    if not entries:
        raise InputError(f"{folder} holds no run. Give the --workdir of a train or sweep command.")
    return write(folder, entries, list(dict.fromkeys(_skipped(folder))), names, last_epochs)


def _skipped(folder: storage.Folder) -> list[str]:
    stored = RunDirectory(folder).description()
    if stored is None:
        return [reason for below in summary.folders_below(folder) for reason in _skipped(below)]
    return stored["skipped"] if stored["command"] == "sweep" else []


def write(
    folder: storage.Folder,
    entries: Sequence[Entry],
    skipped: list[str],
    names: Names | None = None,
    last_epochs: int = 1,
    access: Access = ANYONE,
) -> list[storage.Folder]:
    """Writes the four files of a report, or none of them.

    Args:
      folder: Receives the files.
      entries: Every run, including those that tuning will drop.
      skipped: Why any combinations were not run.
      names: New names for methods and noises, by their present names.
      last_epochs: Each run's test metrics are their mean over this many final epochs.
      access: Who may read the data of any runs that have no workdir.
    """
    if not isinstance(last_epochs, Integral) or last_epochs < 1:
        raise InputError(f"--last_epochs={last_epochs}: it must be a whole number of 1 or more.")
    names = names or {}
    entries = [dataclasses.replace(entry, last_epochs=last_epochs) for entry in entries]
    selection = tuning.select(entries, names)
    groups = summary.groups(selection.entries)
    naming.check(names, groups)
    warnings = [*selection.cautions(), *_too_few_epochs(selection.entries, last_epochs)]
    log_notes(warnings)
    tables = _tables(selection, groups, last_epochs)
    with pages.style():
        figures = [
            (plot.heading, plot.caption, pages.inline_figure(plot.figure))
            for plot in plots.plots(groups, names)
        ]
    rows = numbers(entries, names)
    remarks = [" ".join(str(warning).split()) for warning in warnings]
    files = {
        "report.html": pages.render(
            "runs.html",
            title=f"Runs in {folder.name}",
            tables=tables,
            is_bold=lambda cell: isinstance(cell, exports.Bold),
            warnings=[warning.text for warning in warnings],
            recalls=_recalls(groups, names),
            skipped=skipped,
            figures=figures,
            runs=_about_the_runs(entries),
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
    for entry in entries:
        access |= entry.directory.access if entry.directory else ANYONE
    RunDirectory(folder, access).write_owned(files)
    return [folder / name for name in files]


def numbers(entries: Sequence[Entry], names: Names | None = None) -> list[Flags]:
    """The rows of report.csv: the tables again, as unrounded fractions in columns of their own."""
    selection, rows = tuning.select(entries), []
    groups, shown = summary.groups(selection.entries), summary.metrics_shown(selection.entries)
    papers, defaults = list(comparison.comparisons(groups)), summary.other_differences(groups)
    tested = {i: p for paper in papers for i, p in paper.p_values.items()}
    corrected = {i: p for paper in papers for i, p in paper.corrected.items()}
    chosen = {
        (str(c.group.settings), c.flag): " ".join(map(summary.setting_text, c.by_seed.values()))
        for c in selection.choices
    }
    for index, group in enumerate(groups):
        statuses = [entry.status for entry in group.entries]
        finished, failed = statuses.count("finished"), statuses.count("failed")
        row: Flags = {
            **group.settings,
            **group.statistics(shown),
            "finished": finished,
            "failed": failed,
            "unfinished": len(statuses) - finished - failed,
            "realized_noise_rate": comparison.realised_noise(group.entries),
            "p_against_best": tested.get(index, math.nan),
            "p_holm": corrected.get(index, math.nan),
            **{f"{m}_ci95": significance.half_interval(group.values(m)) for m in shown},
            "name": naming.method(group, names or {}),
            **{f"{flag}_chosen": chosen.get((str(group.settings), flag), "") for _, flag in chosen},
            **defaults[index],
        }
        rows.append(row)
    return rows


def _tables(selection: tuning.Selection, groups: Sequence[Group], last_epochs: int) -> list[Table]:
    when = (
        "at its last step" if last_epochs == 1 else f"the mean over its last {last_epochs} epochs"
    )
    scored = (
        "Each cell is the mean ± its standard error over the seeds that finished. A run's test "
        f"score is {when}."
    )
    tables = [
        Table(paper.title, paper.rows, f"{scored} {comparison.CAPTION}", header_rows=2)
        for paper in comparison.comparisons(groups, selection.names)
    ]
    if selection.choices:
        tables.append(Table("What tuning chose", selection.chosen(), tuning.CAPTION))
    if {"data", "labels"} & set(groups[0].settings):
        scored += " Files of one name had different contents, so a hash keeps them apart."
    tables.append(Table("Results", selection.results(), scored))
    if (defaults := summary.other_differences(groups))[0]:
        cells = ([*map(summary.setting_text, found.values())] for found in defaults)
        rows = naming.headed(groups, selection.names, list(defaults[0]), cells, by_noise=False)
        caption = "These were left at their defaults, which depend on the other settings."
        tables.append(Table("Other settings that differ", rows, caption))
    return tables


@dataclasses.dataclass(frozen=True)
class _AboutTheRuns:
    """What the page says of all the runs, whether or not tuning kept them.

    Attributes:
      repeats: How many are not counted, for having the settings, data and seed of another.
      warnings: The names of the runs that gave each warning.
      others: The name, status and detail of each that has not finished.
      shared: The flags that all have in common.
      notes: How the data was read.
    """

    count: int
    repeats: int
    warnings: dict[str, list[str]]
    others: list[tuple[str, str, str]]
    shared: list[str]
    notes: list[str]


def _about_the_runs(entries: Sequence[Entry]) -> _AboutTheRuns:
    counted = [entry for group in summary.groups(entries) for entry in group.entries]
    warnings: dict[str, list[str]] = {}
    for entry in counted:
        for text in entry.result.get("warnings", ()):
            warnings.setdefault(text, []).append(entry.name)
    first = next((e.directory for e in counted if e.status in ("finished", "unfinished")), None)
    stored = first.description() if first else None
    return _AboutTheRuns(
        count=len(counted),
        repeats=len(entries) - len(counted),
        warnings=warnings,
        others=[(e.name, e.status, _detail(e)) for e in counted if e.status != "finished"],
        shared=[
            f"--{name}={as_text(value)}"
            for name, value in entries[0].config.items()
            if value is not None and all(entry.config.get(name) == value for entry in entries)
        ],
        notes=stored["data"]["notes"] if stored and stored["command"] == "train" else [],
    )


def _too_few_epochs(entries: Sequence[Entry], last_epochs: int) -> list[Caution]:
    counts = [len(entry.last_evaluations()) for entry in entries if entry.status == "finished"]
    short = [count for count in counts if count < last_epochs]
    if last_epochs == 1 or not short:
        return []
    text = (
        f"{len(short)} of the {len(counts)} runs were scored at fewer than {last_epochs} of their "
        f"last {last_epochs} epochs, and their means are over as few as {min(short)}. See --epochs "
        "and --eval_every."
    )
    return [Caution(text)]


def _cell(value: object) -> str:
    return "" if value is None or value != value else as_text(value)


def _recalls(groups: Sequence[Group], names: Names) -> list[list[str]]:
    """Each group's mean recall of each class, or with many classes, of those that fare worst."""
    means = []
    for group in groups:
        found = [entry.result.get("test_recall", {}) for entry in group.entries]
        present = dict.fromkeys(name for recall in found for name in recall)
        values = {name: [r[name] for r in found if r.get(name) is not None] for name in present}
        means.append({name: sum(v) / len(v) for name, v in values.items() if v})
    classes = list(dict.fromkeys(name for mean in means for name in mean))
    worst = sorted(classes, key=lambda name: min(mean.get(name, 1) for mean in means))
    classes = [name for name in classes if name in worst[:_MOST_CLASSES]]
    cells = ([f"{100 * mean[c]:.0f}" if c in mean else "-" for c in classes] for mean in means)
    return naming.headed(groups, names, classes, cells) if classes else []


def _detail(entry: Entry) -> str:
    if entry.status == "unfinished" and entry.history:
        return f"Reached epoch {entry.history[-1]['epoch']} of {entry.config['epochs']}."
    return entry.outcome.reason
