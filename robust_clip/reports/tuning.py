"""Chooses among the values of tuned flags by held-out noisy labels, never by the test set."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from robust_clip._src.fields import as_text
from robust_clip._src.notes import Caution
from robust_clip.reports import comparison, naming, summary
from robust_clip.reports.naming import AS_THEY_ARE, Names
from robust_clip.reports.summary import Entry, Group, Tuned
from robust_clip.runs.formats import Flags, Value

CAPTION = (
    "For each method, noise and seed, the run kept is the one whose last step did best on the "
    "held-out noisy labels; of equals, the first that was asked for."
)
# By flag, as `_families` gives them.
_Families = Mapping[str, list[list[str]]]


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
    tried: list[Value]
    by_seed: dict[int, Value]


@dataclasses.dataclass(frozen=True)
class Selection:
    """The runs that a report counts. It prints as their tables.

    Attributes:
      entries: One for each row and seed. Where a flag was tuned, its value is a `Tuned`.
      choices: What was chosen, for each row and tuned flag.
      warnings: Why a choice may not be the best that the method can do.
      names: The user's names for rows.
    """

    entries: list[Entry]
    choices: list[Choice]
    warnings: list[str]
    names: Names

    def results(self) -> list[list[str]]:
        """A header, then each row's scores."""
        groups, shown = summary.groups(self.entries), summary.metrics_shown(self.entries)
        header = [*(f"{summary.METRICS[metric]} (%)" for metric in shown), "Runs"]
        cells = ([*map(group.cell, shown), group.count()] for group in groups)
        return naming.headed(groups, self.names, header, cells)

    def chosen(self) -> list[list[str]]:
        """A header, then a row for each choice. There must be some."""
        groups = [choice.group for choice in self.choices]
        cells = ([choice.flag, _listed(choice.tried), _by_seed(choice)] for choice in self.choices)
        return naming.headed(groups, self.names, ["Flag", "Tried", "Chosen"], cells)

    def cautions(self) -> list[Caution]:
        """All that a reader of the tables must be warned of."""
        unequal = comparison.unequal_help(self.entries) + comparison.unequal_checks(self.entries)
        return list(map(Caution, (*self.warnings, *unequal)))

    def __str__(self) -> str:
        tables = [self.results(), self.chosen()] if self.choices else [self.results()]
        return "\n\n".join(map(summary.as_columns, tables))


def select(entries: Sequence[Entry], names: Names = AS_THEY_ARE) -> Selection:
    """Of runs that differ only in their tuned flags, keeps one for each seed. Others all stay."""
    kept: list[Entry] = []
    pool_of: dict[str, list[Entry]] = {}
    families = {flag: _families(entries, flag) for flag in _tuned_flags(entries)}
    for pool in _pools(entries, families):
        marks = _marks(pool, families)
        if not marks:
            kept += pool
            continue
        for seed in dict.fromkeys(entry.seed for entry in pool):
            tried = [entry for entry in pool if entry.seed == seed]
            best = max(tried, key=_score)
            # A seed that was tuned under a retired setting stays apart from those that were not.
            retired = {flag: entry.config[flag] for entry in tried for flag in entry.retired}
            config = best.config | marks | retired
            kept.append(dataclasses.replace(best, config=config, given=best.given | marks))
            pool_of[best.name] = pool
    choices, warnings = [], list(_untuned(entries))
    for group in summary.groups(kept) if pool_of else ():
        if pool := pool_of.get(group.entries[0].name, []):
            made = list(_choices(group, pool))
            choices += made
            doubts = (*_at_an_end(made), *_incomplete(pool))
            warnings += [f"{naming.title(group, names)}: {doubt}" for doubt in doubts]
    return Selection(kept, choices, warnings, names)


def _tuned_flags(entries: Sequence[Entry]) -> list[str]:
    return list(dict.fromkeys(flag for entry in entries for flag in entry.tune))


def _families(entries: Sequence[Entry], flag: str) -> list[list[str]]:
    """The sets of names among which a flag was tuned, if there are several.

    A later sweep of numbers widens the range. But `--method=a1,a2` and then `--method=b1,b2` are
    two contests, and one row would lose a method. So names compete only if they were asked for
    together, or with a name in common.
    """
    asked = {tuple(map(str, rivals)): rivals for e in entries if (rivals := e.rivals.get(flag))}
    families: list[list[str]] = []
    for rivals in asked.values():
        if any(value is not None and not isinstance(value, str) for value in rivals):
            return []
        joined = [value for value in rivals if isinstance(value, str)]
        for family in [family for family in families if set(family) & set(joined)]:
            families.remove(family)
            joined = list(dict.fromkeys(family + joined))
        if joined:
            families.append(joined)
    return families if len(families) > 1 else []


def _family(entry: Entry, flag: str, families: _Families) -> list[str]:
    """The one in which a run competes, even if the flag does not apply to it."""
    rivals = entry.rivals.get(flag, ())
    return next((family for family in families[flag] if any(n in rivals for n in family)), [])


def _pools(entries: Sequence[Entry], families: _Families) -> list[list[Entry]]:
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
        contests = [found for f in sorted(entry.tune) if (found := _family(entry, f, families))]
        key = str([fixed, contests, entry.data["source"]]) if entry.tune else index
        pools.setdefault(key, []).append(entry)
    return list(pools.values())


def _marks(pool: Sequence[Entry], families: _Families) -> Flags:
    """What stands for each setting that differs within a pool; nothing if none was tuned."""
    flags = dict.fromkeys(flag for entry in pool for flag in entry.config if flag != "seed")
    varied = [flag for flag in flags if len(_tried(pool, flag)) > 1]
    tuned = [flag for flag in _tuned_flags(pool) if flag in varied]
    if not tuned:
        return {}
    # A setting that follows from a tuned one, as a rate from an optimiser, has no one value.
    marks: Flags = dict.fromkeys(varied)
    return marks | {flag: Tuned(_family(pool[0], flag, families)) for flag in tuned}


def _asked_for(entry: Entry, flag: str) -> Value:
    """A flag's value. One that is off, such as --mixup=0, is stored only as it was given."""
    value = entry.config.get(flag)
    return entry.given.get(flag) if value is None else value


def _value(entry: Entry, flag: str) -> Value:
    """The value that a run had: 0 for a flag that was turned off, None if it does not apply."""
    value = _asked_for(entry, flag)
    return value if entry.config.get(flag) is not None or not value else None


def _tried(pool: Sequence[Entry], flag: str) -> list[Value]:
    values = list({str(_value(entry, flag)): _value(entry, flag) for entry in pool}.values())
    return sorted(values, key=lambda value: (not _is_number(value), _is_number(value) and value))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _score(entry: Entry) -> float:
    """A run that has not finished is kept only if none has, so that its row says so."""
    if entry.status != "finished":
        return -math.inf
    score = entry.result.get(f"validation_{entry.metric}")
    return -1.0 if score is None else score


def _choices(group: Group, pool: Sequence[Entry]) -> Iterator[Choice]:
    as_run = {entry.name: entry for entry in pool}
    finished = [
        as_run[e.name] for e in group.entries if e.status == "finished" and e.name in as_run
    ]
    for flag, value in group.entries[0].config.items():
        if isinstance(value, Tuned):
            by_seed = {entry.seed: _value(entry, flag) for entry in finished}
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
                    f"{count} of {len(choice.by_seed)} seeds chose "
                    f"--{choice.flag}={as_text(value)}, the {end} value tried. That is the end of "
                    "the range, so a better one may lie beyond it."
                )


def _incomplete(pool: Sequence[Entry]) -> Iterator[str]:
    if missing := [entry for entry in pool if entry.status != "finished"]:
        yield (
            f"{len(missing)} of the {len(pool)} runs to choose from failed or "
            "have not finished, so the choice is among the others."
        )


def _untuned(entries: Sequence[Entry]) -> Iterator[str]:
    for flag in _tuned_flags(entries):
        values = _tried([entry for entry in entries if flag in entry.tune], flag)
        if sum(value is not None for value in values) < 2:
            yield f"--tune names {flag}, but these runs do not try two values of it."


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
