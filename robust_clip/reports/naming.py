"""What a report calls each data set, noise and method, in the words of a paper."""

from collections.abc import Collection, Mapping

from robust_clip._src.errors import InputError, listing, suggestion
from robust_clip._src.fields import as_text
from robust_clip.reports.summary import DATA_FLAGS, NOISE_FLAGS, TUNED, Group

# A choice that is not listed here goes by its own name, with a capital.
_NAMES = {
    "ce": "CE",
    "gce": "GCE",
    "sce": "SCE",
    "nce_rce": "NCE+RCE",
    "nce_agce": "NCE+AGCE",
    "anl": "ANL",
    "logit_clip": "LogitClip",
    "forward": "Forward correction",
    "elr": "ELR",
    "elr_plus": "ELR+",
    "sop": "SOP",
    "coteaching": "Co-teaching",
}
_CLIPS = {
    "global": "global clipping",
    "per_example": "per-example clipping",
    "l": "L-clipping",
    "cl": "CL-clipping",
    TUNED: "tuned clipping",
}
_SPOKEN = ("method", "loss", "clip")


def method(group: Group, leave_out: Collection[str] = ()) -> str:
    """As in "GCE + CL-clipping (tau 10)". In brackets is whatever else tells the rows apart."""
    config = group.entries[0].config
    way, loss, clip = (config.get(flag) for flag in _SPOKEN)
    parts = [] if way in (None, "supervised") else [_name("method", way)]
    if loss is not None and (loss != "ce" or not parts):
        parts.append(_name("loss", loss))
    if clip not in (None, "none"):
        parts.append(_CLIPS.get(str(clip), str(clip)))
    details = [
        _detail(flag, value, prefix=f"{way}_")
        for flag, value in group.settings.items()
        if value is not None and flag not in (*_SPOKEN, *DATA_FLAGS, *NOISE_FLAGS, *leave_out)
    ]
    return " + ".join(parts) + (f" ({', '.join(details)})" if details else "")


def noise(group: Group) -> str:
    """As in "Symmetric 40%"; empty if nothing was added to the labels or tells them apart."""
    config, parts = group.entries[0].config, []
    if config["noise"] not in ("symmetric", "pair", "instance"):
        parts.append(config["noise"])
    elif config["noise_rate"] or {"noise", "noise_rate"} & set(group.settings):
        parts.append(f"{config['noise'].capitalize()} {100 * config['noise_rate']:g}%")
    others = [flag for flag in NOISE_FLAGS if flag not in ("noise", "noise_rate")]
    return ", ".join(parts + _details(group, others))


def data(group: Group) -> str:
    """Empty if all the groups have the same data."""
    return ", ".join(_details(group, DATA_FLAGS))


def check(names: Mapping[str, str], groups: Collection[Group]) -> None:
    """Refuses new names for rows or columns that are not there, or one name for two of them."""
    known = list(dict.fromkeys(filter(None, (f(g) for f in (method, noise) for g in groups))))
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


def _name(flag: str, value: str) -> str:
    if value == TUNED:
        return f"Tuned {flag}"
    if ":" in value:  # The user's own.
        return value
    return _NAMES.get(value, value.replace("_", " ").capitalize())


def _details(group: Group, flags: Collection[str]) -> list[str]:
    return [_detail(f, group.settings[f]) for f in flags if group.settings.get(f) is not None]


def _detail(flag: str, value: object, prefix: str = "") -> str:
    words = flag.removeprefix(prefix).replace("_", " ")
    if isinstance(value, bool):
        return words if value else f"no {words}"
    if flag in ("dataset", "model") and value != TUNED:
        return as_text(value)
    return f"{words} {as_text(value)}"
