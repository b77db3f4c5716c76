"""A paper's table: methods down the side, noise across the top, and paired tests."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from robust_clip.reports import naming, significance, summary
from robust_clip.reports.exports import Bold
from robust_clip.reports.naming import AS_THEY_ARE, Names
from robust_clip.reports.summary import Entry, Group

CAPTION = (
    "The best of each column is in bold. A dagger marks those that are not significantly below it, "
    "and a question mark those that share fewer than two seeds with it. The test is a two-sided "
    "t-test, paired by seed, at the 5% level after Holm's correction for the number of rows; or "
    "the sign test, if every seed shows the very same gap."
)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One table.

    Attributes:
      title: What its cells measure, and on which data.
      rows: A header, the realised noise, and then a row for each method.
      p_values: That of each group against the best of its column, by the group's place.
      corrected: The same after Holm's correction within each column.
    """

    title: str
    rows: list[list[str]]
    p_values: dict[int, float]
    corrected: dict[int, float]


def comparisons(groups: Sequence[Group], names: Names = AS_THEY_ARE) -> Iterator[Comparison]:
    """A table for each data set on which several methods ran."""
    places: dict[str, dict[str, dict[str, int]]] = {}
    for index, group in enumerate(groups):
        columns = places.setdefault(naming.data(group), {})
        columns.setdefault(naming.noise(group, names), {})[naming.method(group, names)] = index
    for data, columns in places.items():
        methods = list(dict.fromkeys(method for column in columns.values() for method in column))
        if len(methods) > 1:
            yield _compare(groups, data, methods, columns)


def _compare(
    groups: Sequence[Group],
    data: str,
    methods: Sequence[str],
    columns: Mapping[str, Mapping[str, int]],
) -> Comparison:
    """`columns` has each group's place in `groups`, by its noise and then its method."""
    first = min(index for column in columns.values() for index in column.values())
    metric = f"test_{groups[first].entries[0].metric}"
    table = [["Method", "Wrong labels (%)", *methods]]
    p_values: dict[int, float] = {}
    corrected: dict[int, float] = {}
    for noise, column in columns.items():
        scores = {index: groups[index].by_seed(metric) for index in column.values()}
        tested = _against_the_best(scores)
        p_values |= tested
        corrected |= significance.holm(tested)
        cells = {method: _cell(scores[i], corrected.get(i)) for method, i in column.items()}
        wrong = realised_noise([entry for index in scores for entry in groups[index].entries])
        heading = [noise, "unknown" if math.isnan(wrong) else f"{100 * wrong:.1f}"]
        table.append(heading + [cells.get(method, "-") for method in methods])
    title = f"{summary.METRICS[metric]} (%)" + (f", {data}" if data else "")
    rows = [list(row) for row in zip(*table, strict=True)]
    return Comparison(title, rows, p_values, corrected)


def unequal_help(entries: Sequence[Entry]) -> list[str]:
    """A warning if only some of these runs could draw on a judge or on pretrained weights."""

    def help_of(entry: Entry) -> str:
        config = entry.config
        uses = {
            "--judge": config.get("judge"),
            "--model=hf:NAME": summary.is_fine_tuned(entry),
            "--encoder": config.get("encoder") not in (None, "none"),
        }
        return " and ".join(flag for flag, is_used in uses.items() if is_used)

    kinds = set(map(help_of, entries))
    if len(kinds) < 2 or not ("" in kinds or any("--judge" in kind for kind in kinds)):
        return []
    others = "The others learnt from scratch, so" if "" in kinds else "So"
    return [
        f"Some runs drew on pretrained features, through {', or '.join(sorted(kinds - {''}))}. "
        f"{others} a gap between such rows shows what those features know, and not only which "
        "method is better."
    ]


def unequal_checks(entries: Sequence[Entry]) -> list[str]:
    """A warning if only some of these runs were told any true labels."""
    if len({bool(entry.config.get("checked")) for entry in entries}) < 2:
        return []
    return [
        "Some runs were given true labels, through --checked. A gap between them and the others "
        "shows what those checks are worth, and not only which method is better."
    ]


def realised_noise(entries: Sequence[Entry]) -> float:
    """The mean over seeds of the share of labels that were in fact wrong, or NaN if unknown."""
    rates = Group({}, list(entries)).by_seed("realized_noise_rate")
    return summary.mean_and_error(list(rates.values()))[0]


def _against_the_best(scores: Mapping[int, Mapping[int, float]]) -> dict[int, float]:
    """A p-value for each group whose mean is below the best."""
    means = {index: np.mean(list(found.values())) for index, found in scores.items() if found}
    best = max(means, key=lambda index: means[index], default=0)
    return {
        index: significance.paired_p_value(scores[index], scores[best])
        for index, mean in means.items()
        if means[best] - mean >= significance.ROUNDING
    }


def _cell(scores: Mapping[int, float], p_value: float | None) -> str:
    """The best of a column has no p-value."""
    values = list(scores.values())
    if not values:
        return "-"
    text = summary.as_percent(*summary.mean_and_error(values))
    if p_value is None:
        return Bold(text)
    if math.isnan(p_value):
        return f"{text} ?"
    return f"{text} †" if p_value >= significance.LEVEL else text
