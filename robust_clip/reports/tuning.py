"""Chooses among the values of tuned flags by held-out noisy labels, never by the test set."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from robust_clip._src.fields import as_text
from robust_clip._src.notes import Caution
from robust_clip.reports import comparison, naming, summary
from robust_clip.reports.summary import TUNED, Entry, Group
from robust_clip.targets import TARGETS

CAPTION = (
    "For each method, noise and seed, the run kept is the one whose last step did best on the "
    "held-out noisy labels; of equals, the first that was asked for."
)


@dataclasses.dataclass(frozen=True)
class Choice:
    """What one row of the report chose for one flag.

    Attributes:
      group: The row.
      flag: The tuned flag.
      tried: Its values, with the numbers first and in order.
      by_seed: The value that each seed chose.
    """

    group: Group
    flag: str
    tried: list[object]
    by_seed: dict[int, object]


@dataclasses.dataclass(frozen=True)
class Selection:
    """The runs that a report counts.

    Attributes:
      entries: One for each row and seed. Where a flag was tuned, its value reads "tuned".
      choices: What was chosen, for each row and tuned flag.
      warnings: Why a choice may not be the best that the method can do.
    """

    entries: list[Entry]
    choices: list[Choice]
    warnings: list[str]

    def table(self) -> list[list[str]]:
        """A header, then a row for each choice; nothing if no flag was tuned."""
        rows = [
            [_title(choice.group), choice.flag, _listed(choice.tried), _by_seed(choice)]
            for choice in self.choices
        ]
        return [["Row", "Flag", "Tried", "Chosen"], *rows] if rows else []

    def cautions(self) -> list[Caution]:
        """All that a reader of the tables must be warned of."""
        return [Caution(text) for text in (*self.warnings, *comparison.unequal_help(self.entries))]

    def __str__(self) -> str:
        tables = filter(None, (summary.table(self.entries), self.table()))
        return "\n\n".join(map(summary.as_columns, tables))


def select(entries: Sequence[Entry]) -> Selection:
    """Of runs that differ only in their tuned flags, keeps one for each seed. Others all stay."""
    kept: list[Entry] = []
    rivals: dict[str, list[Entry]] = {}
    for pool in _pools(entries):
        varied = [flag for flag in pool[0].config if flag != "seed" and len(_tried(pool, flag)) > 1]
        tuned = [flag for flag in varied if any(flag in entry.tune for entry in pool)]
        if not tuned:
            kept += pool
            continue
        # A setting that follows from a tuned one, as a rate from an optimiser, has no one value.
        marks = dict.fromkeys(varied) | dict.fromkeys(tuned, TUNED)
        for seed in dict.fromkeys(entry.config["seed"] for entry in pool):
            tried = [entry for entry in pool if entry.config["seed"] == seed]
            best = max(tried, key=_score)
            # A seed that was tuned under a retired setting stays apart from those that were not.
            shown = marks | {flag: e.config[flag] for e in tried for flag in e.retired}
            rivals[best.name] = pool
            kept.append(
                dataclasses.replace(best, config=best.config | shown, given=best.given | marks)
            )
    choices, warnings = [], list(_untuned(entries))
    for group in summary.groups(kept) if rivals else ():
        if pool := rivals.get(group.entries[0].name, []):
            made = list(_choices(group, pool))
            choices += made
            warnings += [*_at_an_end(made), *_incomplete(group, pool)]
    return Selection(kept, choices, warnings)


def _pools(entries: Sequence[Entry]) -> list[list[Entry]]:
    """The runs that compete with each other, over all seeds. An untuned run stands alone."""
    # A flag that has one value wherever it is given separates nothing, though it may not apply.
    asked = dict.fromkeys(flag for entry in entries for flag in entry.given)
    separating = [
        flag
        for flag in asked
        if flag not in ("seed", "data_dir")
        and len({str(_asked_for(entry, flag)) for entry in entries}) > 1
    ]
    pools: dict[object, list[Entry]] = {}
    for index, entry in enumerate(entries):
        fixed = [
            (flag, entry.config[flag])
            for flag in separating
            if flag not in entry.tune and entry.config.get(flag) is not None
        ]
        key = str([fixed, entry.data.get("source")]) if entry.tune else index
        pools.setdefault(key, []).append(entry)
    return list(pools.values())


def _asked_for(entry: Entry, flag: str) -> object:
    """A flag's value. One that is off, such as --mixup=0, is stored only as it was given."""
    value = entry.config.get(flag)
    return entry.given.get(flag) if value is None else value


def _value(entry: Entry, flag: str) -> object:
    """The value that a run had: 0 for a flag that was turned off, None if it does not apply."""
    value = _asked_for(entry, flag)
    return value if entry.config.get(flag) is not None or not value else None


def _tried(pool: Sequence[Entry], flag: str) -> list[object]:
    values = list({str(_value(entry, flag)): _value(entry, flag) for entry in pool}.values())
    return sorted(values, key=lambda value: (not _is_number(value), _is_number(value) and value))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _score(entry: Entry) -> float:
    """A run that has not finished is kept only if none has, so that its row says so."""
    if entry.status != "finished":
        return -math.inf
    score = entry.result.get(f"validation_{TARGETS[entry.config['objective']].metric}")
    return -1.0 if score is None else score


def _choices(group: Group, pool: Sequence[Entry]) -> Iterator[Choice]:
    as_run = {entry.name: entry for entry in pool}
    finished = [
        as_run[e.name] for e in group.entries if e.status == "finished" and e.name in as_run
    ]
    for flag, value in group.entries[0].config.items():
        if value == TUNED:
            by_seed = {entry.config["seed"]: _value(entry, flag) for entry in finished}
            yield Choice(group, flag, _tried(pool, flag), by_seed)


def _at_an_end(choices: Sequence[Choice]) -> Iterator[str]:
    for choice in choices:
        numbers = list(filter(_is_number, choice.tried))
        ends = {"smallest": numbers[0], "largest": numbers[-1]} if numbers else {}
        for end, value in ends.items():
            count = list(choice.by_seed.values()).count(value)
            # Nothing lies beyond 0, or beyond infinity, which is stored as the text "inf".
            if count and value != 0 and not (end == "largest" and "inf" in choice.tried):
                yield (
                    f"{_title(choice.group)}: {count} of {len(choice.by_seed)} seeds chose "
                    f"--{choice.flag}={as_text(value)}, the {end} value tried. That is the end of "
                    "the range, so a better one may lie beyond it."
                )


def _incomplete(group: Group, pool: Sequence[Entry]) -> Iterator[str]:
    if missing := [entry for entry in pool if entry.status != "finished"]:
        yield (
            f"{_title(group)}: {len(missing)} of the {len(pool)} runs to choose from failed or "
            "have not finished, so the choice is among the others."
        )


def _untuned(entries: Sequence[Entry]) -> Iterator[str]:
    for flag in dict.fromkeys(flag for entry in entries for flag in entry.tune):
        values = _tried([entry for entry in entries if flag in entry.tune], flag)
        if sum(value is not None for value in values) < 2:
            yield f"--tune names {flag}, but these runs do not try two values of it."


def _title(group: Group) -> str:
    return "; ".join(filter(None, (naming.method(group), naming.data(group), naming.noise(group))))


def _listed(values: Sequence[object]) -> str:
    return ", ".join(map(summary.setting_text, values))


def _by_seed(choice: Choice) -> str:
    """As in "2 (seeds 0, 1); 10 (seed 2)"."""
    parts = []
    for value in choice.tried:
        if seeds := [seed for seed, chosen in choice.by_seed.items() if chosen == value]:
            noun = "seed" if len(seeds) == 1 else "seeds"
            parts.append(f"{summary.setting_text(value)} ({noun} {_listed(seeds)})")
    return "; ".join(parts)
