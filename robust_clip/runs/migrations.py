"""Converts what earlier releases stored into today's format, as it is read.

No other module knows a format version. Files are converted in memory only. One that is written
again carries today's version, but may keep old parts, such as a sweep's earlier runs. So a part
that is missing is filled in whatever the version, and the version is consulted only where the same
data has changed its meaning.

| Format | What it lacks, or means otherwise |
|---|---|
| 1 | One method, and one automatic tau for all classes. No hash of the source, and no ledger |
| 2 | The rule `version2` for tau. A fit's decisions are in its result, and know only row numbers |
| 3 | The rule `by_class`. Rows are split one by one, and not calibrated. A blank label is a drop |
| 4 | At first, x_val and unlabelled rows were unused, texts joined, and pictures put on white |
"""

import contextlib
import hashlib
import io
import re
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from flax import traverse_util

from robust_clip._old_states import upgrade_state
from robust_clip._src.errors import InputError
from robust_clip._src.notes import Caution, Note
from robust_clip.runs import formats, storage
from robust_clip.runs.formats import Description, Flags, Hashes, PlannedRun, Source
from robust_clip.training.named_arrays import Arrays, flatten

if TYPE_CHECKING:
    import pandas as pd

# A JSON object of any format, and so of no one shape.
_Json = dict[str, Any]

_RETIRED_RULES, _TODAYS_RULE = ("pooled", "version2", "by_class"), "budget"
# Flags that now act without being given, and the values under which they do not.
_NOW_ON_UNASKED: Flags = {"validation_data": "none", "unlabelled": False}
_UNKNOWN_SOURCE = Source(examples="", noisy_labels="")


def read(path: storage.Folder) -> _Json | None:
    """One of a workdir's JSON files, other than config.json; None if it does not exist."""
    stored = formats.read_json(path)
    conversions: dict[str, Callable[[_Json], _Json]] = {
        "result.json": _result,
        "model.json": _fitted_model,
        ".robust_clip_sample.json": _sample,
        "progress.json": _manifest,
    }
    if stored is None or path.name not in conversions:
        return stored
    return conversions[path.name](stored)


def _fill(stored: _Json, **defaults: object) -> None:
    for key, value in defaults.items():
        stored.setdefault(key, value)


# config.json


def description(folder: storage.Folder) -> Description | None:
    """The folder's config.json, or None if it has none."""
    stored = formats.read_json(folder / "config.json")
    if stored is None:
        return None
    version = stored.pop("format_version")
    stored.pop("robust_clip_version", None)
    stored.update(remarks=[], warnings=[])
    if stored["command"] == "train":
        _train(stored, version)
    elif stored["command"] == "sweep":
        _sweep(stored, version, folder)
    elif stored["command"] == "fit":
        _fit(stored, version, folder)
    return cast(Description, stored)


def _train(stored: _Json, version: int) -> None:
    _run(stored, version)
    _fill(stored, networks=1, code={})
    _fill(stored["data"], calibration_examples=0, judge=None)
    _reading(stored)
    if "group" in stored["implied"]:
        stored["remarks"].append(_KEEPS_ITS_SPLIT)
    if (earlier := stored.get("earlier_rule")) and earlier["steps"]:
        stored["warnings"].append(
            f"This run took its first {earlier['steps']:,} steps under the rule {earlier['name']}, "
            f"which is gone, and goes on under {_TODAYS_RULE}. To publish it, train it afresh."
        )


def _sweep(stored: _Json, version: int, folder: storage.Folder) -> None:
    _fill(stored, skipped=[])
    runs = stored["runs"]
    for name, run in runs.items():
        _run(run, version)
        _fill(run, tune=[])
        if run["successors"] and not _is_under_its_old_rule(folder / name):
            run.update(config=run["config"] | run["successors"], successors={})
            run["given"].pop("tau_rule", None)
    # Runs that name no rivals compete with all the others that the same flag tunes.
    unnamed = [run for run in runs.values() if "rivals" not in run]
    tried: dict[str, dict[str, object]] = {}
    for run in unnamed:
        for flag in run["tune"]:
            value = run["config"].get(flag)
            tried.setdefault(flag, {})[str(value)] = value
    for run in unnamed:
        run["rivals"] = {flag: list(tried[flag].values()) for flag in run["tune"]}
    if any("group" in run["implied"] for run in runs.values()):
        stored["remarks"].append(_KEEPS_ITS_SPLIT)


_KEEPS_ITS_SPLIT = (
    "What an earlier release began here keeps its split, as under --group=none --nocalibrate. New "
    "runs keep groups and copies on one side, and calibrate after a clip or a robust method."
)


def _run(run: _Json, version: int) -> None:
    """Converts what a train's description shares with a sweep's record of a run."""
    config = run["config"]
    if version == 1:
        _fill(config, method="supervised", tau_rule="pooled" if config["tau"] == "auto" else None)
    if version == 2 and (config.get("tau_rule") == "by_class" or config["method"] == "adaptive"):
        config["tau_rule"] = "version2"
    if version == 3 and config["method"] in ("adaptive", "consistent"):
        config["tau_rule"] = config.get("tau_rule") or "by_class"
    if version <= 3:
        config["group"] = "none"
        run["implied"] = {"group": "none", "calibrate": False}
    _fill(run, implied={})
    # A run stores every setting of its release, so one that it lacks did not exist.
    run["implied"] |= {flag: off for flag, off in _NOW_ON_UNASKED.items() if flag not in config}
    _fill(run["data"], source=_UNKNOWN_SOURCE)
    run["successors"] = {}
    if config.get("tau_rule") in _RETIRED_RULES:
        # Today only the clip has this flag. A method has the rule built in.
        run["successors"] = {"tau_rule": _TODAYS_RULE if config["tau"] == "auto" else None}


def _is_under_its_old_rule(folder: storage.Folder) -> bool:
    """A sweep's run is not if it has yet to start, or has gone on under today's rule."""
    with contextlib.suppress(InputError):  # A damaged run is named when its turn comes.
        own = description(folder)
        return own is not None and own["command"] == "train" and bool(own["successors"])
    return True


def succeeded(stored: formats.TrainDescription, step: int) -> _Json:
    """What config.json must hold once a run with `successors` trains on from this step."""
    earlier = {"name": stored["config"]["tau_rule"], "steps": step}
    config = stored["config"] | stored["successors"]
    return {**stored, "config": config, "earlier_rule": earlier}


_FLAGS_NEW_TO_FIT = (
    *("no_label", "encoding", "header", "id", "ignore", "categorical", "text", "encoder"),
    *("group", "weight", "votes", "decisions", "test_data", "validation_data"),
)


def _fit(stored: _Json, version: int, folder: storage.Folder) -> None:
    data = stored["data"]
    _fill(stored["config"], **dict.fromkeys(_FLAGS_NEW_TO_FIT))
    _fill(stored, paths={})
    _fill(data, before_review=data["fingerprint"], validation_examples=0)
    _reading(stored)
    stored["parts"] = formats.parts_of(data["fingerprint"])
    if version > 3:
        return
    stored["parts"] = formats.PARTS
    result = read(folder / "result.json")
    if "review" in stored:
        # It knew only the newest file of decisions, and the browser knew it by its data.
        review = stored["review"]
        last_file = review.pop("last_file")
        review.update(applied=[last_file] if last_file else [], key=data["before_review"])
    else:
        decisions = result["decisions"] if result else []
        stored["review"] = formats.StoredReview(
            decisions=decisions, round=0, applied=[], rows_moved=False, key=""
        )
    if version == 1 and not result:
        stored["remarks"].append(
            "An earlier release began this fit, so its candidates are trained again."
        )
    if result and stored["config"]["ignore"] and (folder / "report.html").exists():
        stored["warnings"].append(
            "an earlier release wrote these results, and they show the columns of --ignore. To "
            "write them without, delete report.html and run this command again."
        )


def _reading(stored: _Json) -> None:
    """How a run or a fit read its data. A note that it was Latin-1 becomes --encoding."""
    _featuriser(stored["data"]["encoding"])
    if any("so it is read as latin-1" in note for note in stored["data"]["notes"]):
        stored["config"]["encoding"] = stored["config"].get("encoding") or "iso8859-1"


def _featuriser(stored: _Json) -> None:
    for terms in (stored.get("ngrams") or {}).values():
        _fill(terms, longest=5_000)  # The characters of each text that were read.
    if "max_length" in (model := stored.get("pretrained", {})):
        _fill(model, pair=False)  # Two columns of text were joined.
    elif "crop" in model:
        _fill(model, on_white=True)


# With the files, these fix a run's fingerprint.
_DRAWN_BY = (
    *("dataset", "label", "clean_label", "noisy_labels", "noise", "seed", "noise_rate", "pi"),
    *("pi_prime", "positive", "negative", "first_rows", "train_size", "imbalance", "group"),
    *("init_from", "transition"),
)


def find_sources(runs: Iterable[PlannedRun], hashes_now: Callable[[Flags], Hashes]) -> None:
    """Gives a run of format 1 its source, if its flags still give the data that it had."""
    for run in runs:
        if run["data"]["source"] == _UNKNOWN_SOURCE:
            with contextlib.suppress(InputError):  # Its data has gone.
                now = hashes_now(run["implied"] | run["given"])
                if now["fingerprint"] == run["data"]["fingerprint"]:
                    run["data"] = now


def with_sources(runs: Mapping[str, PlannedRun]) -> dict[str, PlannedRun]:
    """Runs by their paths, with a stand-in for each source that format 1 did not hash.

    Such a run has the source of any other with its fingerprint. The rest share one, unless two
    runs show that a file differed; then those of each folder have their own.
    """
    known: dict[str, Source] = {}
    drawn: dict[str, set[str]] = {}
    for run in runs.values():
        fingerprint = run["data"]["fingerprint"]
        drawn.setdefault(str([*map(run["config"].get, _DRAWN_BY)]), set()).add(fingerprint)
        if run["data"]["source"] != _UNKNOWN_SOURCE:
            known[fingerprint] = run["data"]["source"]
    differed = any(len(fingerprints) > 1 for fingerprints in drawn.values())

    def hashes(path: str, stored: Hashes) -> Hashes:
        if stored["source"] != _UNKNOWN_SOURCE:
            return stored
        folder = path.partition("/")[0] if differed else ""
        stand_in = Source(examples=hashlib.sha256(folder.encode()).hexdigest(), noisy_labels="")
        return {**stored, "source": known.get(stored["fingerprint"], stand_in)}

    return {path: {**run, "data": hashes(path, run["data"])} for path, run in runs.items()}


# The other files of a workdir


def _result(stored: _Json) -> _Json:
    if "candidates" in stored:  # A fit's.
        _fill(stored, files=list(formats.FIT_FILES), columns=[], decisions=[], conflicts=[])
        _fill(stored, warnings=[], verdict=None, measured=None)
        _fill(stored, noise_rate_interval=None, interval_source=None)
    elif "steps" in stored:  # A run's.
        _fill(stored, warnings=[], test_recall={}, calibrated_to=None)
    return stored


def _fitted_model(stored: _Json) -> _Json:
    stored["config"] = {name: stored["config"][name] for name in ("model", "hidden")}
    _fill(stored["preprocessing"], pieces=[])
    return stored


def _sample(stored: _Json) -> _Json:
    _fill(stored, deleted=[])
    return stored


def _manifest(stored: _Json) -> _Json:
    _fill(stored, large=[])
    return stored


def checkpoint(arrays: Arrays, num_classes: int) -> Arrays:
    """A checkpoint's arrays, with today's state for every automatic tau in it."""
    for part in ("optimizer.", "method."):
        own = {name: array for name, array in arrays.items() if name.startswith(part)}
        if any(name.endswith(".descent") for name in own):
            tree = upgrade_state(traverse_util.unflatten_dict(own, sep="."), num_classes)
            arrays = arrays | {name: np.asarray(array) for name, array in flatten(tree).items()}
    return arrays


# Format 1 kept no ledger of its files, so they are known by their contents.
_UNLISTED = {
    "report.html": rb"<!DOCTYPE html>.*<footer>Written by robust_clip [\d.]+</footer>.{,20}",
    "report.md": rb"\|[^\n]*\(%\) \| Runs \|\n(\|[^\n]*\|\n)+",
    "report.csv": rb"[^\n]*_stderr,finished,failed,unfinished\r\n.*",
    "report.tex": rb"\\begin\{tabular\}\{l+\}\n\\hline\n[^\n]* & Runs \\\\\n.*\\end\{tabular\}\n",
    "suspects.csv": rb"row,given_label,suggested_label,score,flagged,([^\n]*,)?note\r\n.*",
    "model.json": rb'\{\n  "format_version": 1,\n  "config": .*',
    "model.npz": rb"PK\x03\x04.{26}0\.\w+\..*",
}


def ledger(path: storage.Folder) -> dict[str, list[str]]:
    """The checksums of the files that we have written beside this ledger, by name."""
    stored = formats.read_json(path)
    checksums: dict[str, list[str]] = stored["files"] if stored else {}
    for name, pattern in _UNLISTED.items():
        if name not in checksums and (path.parent / name).is_file():
            content = (path.parent / name).read_bytes()
            if re.fullmatch(pattern, content, re.S):
                checksums[name] = [hashlib.sha256(content).hexdigest()]
    return checksums


def suspects(table: "pd.DataFrame") -> "pd.DataFrame":
    """suspects.csv, with the columns `flagged` and `note` added if it lacks them."""
    if "flagged" not in table:
        disputed = table.suggested_label != table.given_label
        table.insert(4, "flagged", disputed & (table.score > 0.5))
        table.insert(5, "note", np.nan)
    return table


# The pages of formats 2 and 3 saved their decisions under these, and wrote a drop as a blank.
_HEADERS_WHERE_A_BLANK_DROPS = (
    ("row", "label", "given_label"),
    ("row", "label", "given_label", "item", "fingerprint", "list"),
)


def decided_labels(
    file: str, header: Sequence[str], labels: Sequence[str]
) -> tuple[list[str], list[Note]]:
    """The column `label` of a file of decisions, and notes on it."""
    blanks = sum(not label.strip() for label in labels)
    if not blanks or tuple(header) not in _HEADERS_WHERE_A_BLANK_DROPS:
        return list(labels), []
    caution = Caution(
        f"{file} has the header that an earlier release's page wrote, under which a blank label "
        f"drops its row. Rows dropped so: {blanks:,}. Under any other header, a blank decides "
        "nothing."
    )
    return [label if label.strip() else "<drop>" for label in labels], [caution]


# Pickled estimators


class _Fields:
    """Receives the fields of a pickled dataclass."""


class _Values:
    """Turns a pickled named tuple into a list."""

    def __new__(cls, *values: object) -> list[object]:  # type: ignore[misc]
        return list(values)


def accept_pickles() -> None:
    """Format 1 pickled an estimator's internal objects, so their old names must still resolve."""
    for module, name, stand_in in (
        ("workflows.fit.ensemble", "Ensemble", _Fields),
        ("workflows.fit.preprocessing", "Preprocessing", _Fields),
        ("workflows.fit.pieces", "Piece", _Values),
        ("training.config", "Config", _Fields),
        ("data.scaling", "Scaling", _Fields),
    ):
        path = f"robust_clip.{module}"
        setattr(sys.modules.setdefault(path, types.ModuleType(path)), name, stand_in)


def estimator(pickled: _Json) -> _Json:
    """The state of a pickled `RobustClassifier`, in which `_model` is a fit's files by name."""
    state = dict(pickled)
    version = state.pop("_format_version", 1)
    formats.check_version("This pickled RobustClassifier", version)
    _fill(state, categorical=None, ignore=None, encoder="auto", text=None)
    if "_model" in state:
        _featuriser(state["_encoding"])
        if version == 1:
            state["_model"] = _as_files(vars(state["_model"]))
    return state


def _as_files(ensemble: _Json) -> dict[str, str | bytes]:
    preprocessing = vars(ensemble["preprocessing"])
    scaling = {name: values.tolist() for name, values in vars(preprocessing["scaling"]).items()}
    model = {
        "config": vars(ensemble["config"]),
        "num_classes": ensemble["num_classes"],
        "preprocessing": preprocessing | {"scaling": scaling},
        "weights": ensemble["weights"],
        "offset": ensemble["offset"],
    }
    arrays = {
        f"{index}.{name}": array
        for index, member in enumerate(ensemble["members"])
        for name, array in member.items()
    }
    npz = io.BytesIO()
    np.savez(npz, **arrays)
    return {"model.json": formats.versioned(_fitted_model(model)), "model.npz": npz.getvalue()}
