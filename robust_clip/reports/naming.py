"""What every table, plot and warning calls each data set, noise and method."""

import types
from collections.abc import Collection, Iterable, Mapping, Sequence

from robust_clip._src.errors import InputError, listing, suggestion
from robust_clip._src.fields import as_text
from robust_clip.reports.summary import DATA_FLAGS, NOISE_FLAGS, Group, Tuned
from robust_clip.runs.formats import Value

# The user's names for methods and noises, by ours.
Names = Mapping[str, str]
AS_THEY_ARE: Names = types.MappingProxyType({})
AS_GIVEN = "Labels as given"

# A choice that is not listed here goes by its own name, with a capital.
_NAMES = {
    "ce": "CE",
    "gce": "GCE",
    "sce": "SCE",
    "nce_rce": "NCE+RCE",
    "nce_agce": "NCE+AGCE",
    "anl": "ANL",
    "logit_clip": "LogitClip",
    "cdpo": "cDPO",
    "rdpo": "rDPO",
    "asl": "ASL",
    "forward": "Forward correction",
    "elr": "ELR",
    "elr_plus": "ELR+",
    "sop": "SOP",
    "coteaching": "Co-teaching",
}
_CLIPS = {
    "none": "no clipping",
    "global": "global clipping",
    "per_example": "per-example clipping",
    "l": "L-clipping",
    "cl": "CL-clipping",
}
_SPOKEN = ("method", "loss", "clip")
_DRAWN = ("symmetric", "pair", "instance", "missing")
_OTHER_NOISE_FLAGS = [flag for flag in NOISE_FLAGS if flag not in ("noise", "noise_rate")]


def method(group: Group, names: Names = AS_THEY_ARE) -> str:
    """As in "GCE + CL-clipping (tau 10)". In brackets is whatever else tells the rows apart."""
    config = group.entries[0].config
    way, loss, clip = (config.get(flag) for flag in _SPOKEN)
    parts = [] if way in (None, "supervised") else [_choice("method", way)]
    if loss is not None and (loss != "ce" or not parts):
        parts.append(_choice("loss", loss))
    if clip not in (None, "none"):
        parts.append(_choice("clip", clip))
    details = [
        _detail(flag.removeprefix("method.").removeprefix(f"{way}_"), value)
        for flag, value in group.settings.items()
        if value is not None and flag not in (*_SPOKEN, *DATA_FLAGS, *NOISE_FLAGS)
    ]
    name = " + ".join(parts) + (f" ({', '.join(details)})" if details else "")
    return names.get(name, name)


def noise(group: Group, names: Names = AS_THEY_ARE) -> str:
    """As in "Symmetric 40%"."""
    kind, parts = _noise_kind(group), []
    if kind not in _DRAWN:
        parts.append(kind)
    elif noise_rate(group) or {"noise", "noise_rate"} & set(group.settings):
        parts.append(f"{kind.capitalize()} {100 * noise_rate(group):g}%")
    name = ", ".join(parts + _details(group, _OTHER_NOISE_FLAGS)) or AS_GIVEN
    return names.get(name, name)


def noise_at_any_rate(group: Group) -> str:
    """As in "Symmetric", for a plot against the rate."""
    kind = _noise_kind(group)
    shown = kind.capitalize() if kind in _DRAWN else kind
    return ", ".join([shown, *_details(group, _OTHER_NOISE_FLAGS)])


def noise_rate(group: Group) -> float:
    rate = group.entries[0].config["noise_rate"]
    return rate if isinstance(rate, int | float) else 0.0


def data(group: Group) -> str:
    """Empty if all the groups have the same data."""
    return ", ".join(_details(group, DATA_FLAGS))


def title(group: Group, names: Names = AS_THEY_ARE) -> str:
    """A group's method, data and noise, for a sentence."""
    parts = method(group, names), data(group), noise(group, names)
    return "; ".join(part for part in parts if part not in ("", AS_GIVEN))


def headed(
    groups: Sequence[Group],
    names: Names,
    header: Sequence[str],
    cells: Iterable[Sequence[str]],
    by_noise: bool = True,
) -> list[list[str]]:
    """A table with a row of cells for each group, after its method and any data and noise.

    Unless it is `by_noise`, groups that differ only in their noise share a row.
    """
    leading = {
        "Data": [data(group) for group in groups],
        "Noise": [noise(group, names) for group in groups if by_noise],
    }
    leading = {heading: column for heading, column in leading.items() if len(set(column)) > 1}
    leading["Method"] = [method(group, names) for group in groups]
    starts = zip(*leading.values(), strict=True)
    rows = dict.fromkeys((*start, *rest) for start, rest in zip(starts, cells, strict=True))
    return [[*leading, *header], *map(list, rows)]


def check(names: Names, groups: Collection[Group]) -> None:
    """Refuses new names for rows or columns that are not there, or one name for two of them."""
    known = list(dict.fromkeys([*map(method, groups), *map(noise, groups)]))
    for old in names:
        if old not in known:
            raise InputError(
                f"--names: no row or column is called {old!r}.{suggestion(old, known)} They are "
                f"{listing(map(repr, known), limit=40)}."
            )
    renamed = [names.get(old, old) for old in known]
    for new in names.values():
        if renamed.count(new) > 1:
            raise InputError(f"--names would call two rows or columns {new!r}.")


def _noise_kind(group: Group) -> str:
    return as_text(group.entries[0].config["noise"])


def _choice(flag: str, value: Value) -> str:
    """A method, a loss or a clip."""
    if isinstance(value, Tuned):
        if value.among:
            return f"Best of {', '.join(_choice(flag, name) for name in value.among)}"
        return "tuned clipping" if flag == "clip" else f"Tuned {flag}"
    text = as_text(value)
    if ":" in text:  # The user's own.
        return text
    if flag == "clip":
        return _CLIPS.get(text, text)
    return _NAMES.get(text, text.replace("_", " ").capitalize())


def _details(group: Group, flags: Collection[str]) -> list[str]:
    return [_detail(f, group.settings[f]) for f in flags if group.settings.get(f) is not None]


def _detail(flag: str, value: Value) -> str:
    words = flag.replace("_", " ")
    if isinstance(value, bool):
        return words if value else f"no {words}"
    if flag in ("dataset", "model") and not isinstance(value, Tuned):
        return as_text(value)
    return f"{words} {as_text(value)}"
