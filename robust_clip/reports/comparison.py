"""A paper's table: methods down the side, noise across the top, and paired tests."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from robust_clip.reports import naming, significance, summary
from robust_clip.reports.exports import Bold
from robust_clip.reports.summary import Entry, Group
from robust_clip.targets import TARGETS

CAPTION = (
    "Each cell is the mean over seeds ± half the width of its 95% confidence interval (Student's "
    "t). The best of each column is in bold. A dagger marks those that a two-sided t-test, paired "
    "by seed, does not put below it at the 5% level, after Holm's correction for the number of "
    "rows. If every seed shows the very same gap, the sign test is used instead. With fewer than "
    "two shared seeds there is no test, which a question mark shows."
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


def comparisons(
    groups: Sequence[Group], names: Mapping[str, str] | None = None
) -> Iterator[Comparison]:
    """A table for each data set on which several methods ran. `names` renames rows and columns."""
    names = names or {}
    problems: dict[str, dict[str, dict[str, int]]] = {}
    for index, group in enumerate(groups):
        columns = problems.setdefault(naming.data(group), {})
        columns.setdefault(naming.noise(group), {})[naming.method(group)] = index
    for data, columns in problems.items():
        methods = list(dict.fromkeys(method for column in columns.values() for method in column))
        if len(methods) < 2:
            continue
        first = groups[next(iter(next(iter(columns.values())).values()))].entries[0]
        metric = "test_" + TARGETS[first.config["objective"]].metric
        table = [["Method", "Wrong labels (%)", *(names.get(m, m) for m in methods)]]
        p_values: dict[int, float] = {}
        corrected: dict[int, float] = {}
        for noise, column in columns.items():
            scores = {index: groups[index].by_seed(metric) for index in column.values()}
            tested = _against_the_best(scores)
            p_values |= tested
            corrected |= significance.holm(tested)
            cells = {m: _cell(scores[i], corrected.get(i)) for m, i in column.items()}
            wrong = realised_noise([e for index in scores for e in groups[index].entries])
            heading = [
                names.get(noise, noise or "Labels as given"),
                "unknown" if math.isnan(wrong) else f"{100 * wrong:.1f}",
            ]
            table.append(heading + [cells.get(method, "-") for method in methods])
        title = f"{summary.METRICS[metric]} (%)" + (f", {data}" if data else "")
        rows = [list(row) for row in zip(*table, strict=True)]
        yield Comparison(title, rows, p_values, corrected)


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
    text = summary.as_percent(float(np.mean(values)), significance.half_interval(values))
    if p_value is None:
        return Bold(text)
    if math.isnan(p_value):
        return f"{text} ?"
    return f"{text} †" if p_value >= significance.LEVEL else text
