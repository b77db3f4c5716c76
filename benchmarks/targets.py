"""Trains on real tags, words and preferences, with the clips beside the plain loss and the rivals.

--data_dir holds a folder `targets`, with NAME_train.jsonl.gz and NAME_test.jsonl.gz for arguments,
emotions and wikigold; docs/sources.md says what they are. Nothing of ours is tuned. The rivals run
at every setting, so that a reader can pick their best in hindsight.
"""

import dataclasses
import functools
import hashlib
import pathlib
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
from resuming import kept_json
from scripting import Experiment, TrainingFlags

import robust_clip as rc
from robust_clip._src.errors import InputError
from robust_clip._src.fields import Flag, Names
from robust_clip.cli import runtime
from robust_clip.data.features import encoders
from robust_clip.experiment import task
from robust_clip.experiment.settings import Settings
from robust_clip.reports import summary

SEEDS, CHECKS = 3, 50
FLIP_RATES = (0.02, 0.1, 0.2, 0.3, 0.4, 0.45, 0.49)
Keywords = dict[str, Any]
OURS: dict[str, Keywords] = {
    "plain": {},
    "auto": {"clip": "cl"},
    "adaptive": {"method": "adaptive"},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(TrainingFlags):
    sets: Annotated[Names, Flag("Which to train on, as in emotions:wikigold.")] = (
        "arguments",
        "emotions",
        "wikigold",
    )
    peer: Annotated[bool, Flag("With --nopeer, transformers is left out.")] = True


class Cell(NamedTuple):
    """One line of the table. `score` trains it with a seed."""

    labels: str
    model: str
    method: str
    score: Callable[[int], float]


class Data(NamedTuple):
    train: pd.DataFrame
    test: pd.DataFrame
    recipe: Keywords

    def scorer(self, metric: str, train: pd.DataFrame, **flags: Any) -> Callable[[int], float]:
        def score(seed: int) -> float:
            given: Keywords = self.recipe | flags | {"test_data": self.test, "seed": seed}
            return rc.train(train, eval_every=1000, quiet=True, **given).result[metric]

        return score


def arguments(data: Data, encoder: str) -> Iterator[Cell]:
    methods = OURS | {name: {"loss": name} for name in ("sigmoid", "barrier_hinge")}
    for loss in ("cdpo", "rdpo"):
        methods |= {f"{loss} {rate}": {"loss": loss, "flip_rate": rate} for rate in FLIP_RATES}
    methods |= {f"plain, {count} epochs": {"epochs": count} for count in (1, 2, 4, 8, 16)}
    longer = np.sign(data.test.chosen.str.len() - data.test.rejected.str.len())
    yield Cell("none", "none", "the longer wins", lambda _: float(np.mean(longer + 1) / 2))
    for model in ("linear", "mlp"):
        for labels, rate in (("30% more flipped", 0.3), ("given", 0.0)):
            for method, own in methods.items():
                flags = own | {"encoder": encoder, "model": model, "noise_rate": rate}
                score = data.scorer("test_accuracy", data.train, target="preference", **flags)
                yield Cell(labels, model, method, score)


def emotions(data: Data, encoder: str) -> Iterator[Cell]:
    given = data.train[["text", "label"]]
    true, metric = given.assign(label=data.train.clean_label), "test_mean_average_precision"
    missing = {"noise": "missing", "noise_rate": 0.3}
    versions = {"given": (given, {}), "true": (true, {}), "true, 30% missing": (true, missing)}
    rivals = {f"asl {power}": {"loss": "asl", "asl_power": power} for power in (0, 1, 2, 4, 8, 16)}
    rivals |= {f"plain, {count} epochs": {"epochs": count} for count in (1, 2, 4, 8, 16)}
    for model in ("linear", "mlp"):
        common = {"target": "tags", "encoder": encoder, "model": model}
        for labels, (train, noise) in versions.items():
            for method, own in (OURS | (rivals if labels == "given" else {})).items():
                yield Cell(
                    labels, model, method, data.scorer(metric, train, **common, **noise, **own)
                )
        yield from _with_checks(data, given, metric, model, common)


def wikigold(data: Data, encoder: str) -> Iterator[Cell]:
    given = data.train[["tokens", "label"]]
    true, common = (
        given.assign(label=data.train.clean_label),
        {"target": "tokens", "model": f"hf:{encoder}"},
    )
    for method, own in OURS.items():
        yield Cell("given", "fine-tuned", method, data.scorer("test_f1", given, **common, **own))
    yield from _with_checks(data, given, "test_f1", "fine-tuned", common)
    on_every_row = OURS["auto"] | {"calibrate": False}
    for method, own in {"plain": {}, "auto": OURS["auto"], "auto, all rows": on_every_row}.items():
        score = data.scorer("test_f1", true, **common, **own)
        yield Cell("true", "fine-tuned", method, score)

    def of_peer(seed: int) -> float:
        from transformers_peer import tag_words  # noqa: PLC0415 - torch is an extra.

        flags = data.recipe | common | {"dataset": given, "test_data": data.test, "seed": seed}
        return tag_words(task.prepare(Settings.of(**flags)), given, data.test)

    yield Cell("given", "fine-tuned", "transformers", of_peer)


def _with_checks(
    data: Data, given: pd.DataFrame, metric: str, model: str, flags: Keywords
) -> Iterator[Cell]:
    """The same random rows are checked, or have their labels replaced."""

    def rows(seed: int) -> list[int]:
        return np.random.RandomState(seed).permutation(len(given))[:CHECKS].tolist()

    def replaced(seed: int) -> float:
        labels = given.label.where(~given.index.isin(rows(seed)), data.train.clean_label)
        return data.scorer(metric, given.assign(label=labels), **flags)(seed)

    def checked(seed: int) -> float:
        checks = {row: data.train.clean_label[row] for row in rows(seed)}
        return data.scorer(metric, given, checked=checks, **flags)(seed)

    yield Cell(f"{CHECKS} checked", model, "replaced", replaced)
    yield Cell(f"{CHECKS} checked", model, "checked", checked)


SETS = {
    "arguments": (arguments, encoders.ENGLISH),
    "emotions": (emotions, encoders.MULTILINGUAL),
    "wikigold": (wikigold, encoders.ENGLISH),
}


def read(experiment: Experiment[Flags], name: str) -> Data:
    folder = pathlib.Path(experiment.flags.data_dir or ".") / "targets"
    files = [folder / f"{name}_{split}.jsonl.gz" for split in ("train", "test")]
    if lacking := [file for file in files if not file.is_file()]:
        raise InputError(f"There is no {lacking[0]}. Name its folder's parent with --data_dir.")
    train, test = (pd.read_json(file, lines=True, dtype=False) for file in files)
    if experiment.quick:
        return Data(train[:100], test[:20], {"max_steps": 1, "max_length": 24})
    return Data(train, test, {})


def scores_of(experiment: Experiment[Flags], name: str, cell: Cell) -> list[float]:
    """In percent. Each run is kept as it finishes, so that the script can be stopped and go on."""
    flags, found = experiment.flags, []
    may_train = flags.train and name in flags.sets and (flags.peer or cell.method != "transformers")
    for seed in range(1 if experiment.quick else SEEDS):
        key = hashlib.sha256(repr((name, *cell[:3], seed)).encode()).hexdigest()[:16]
        if (file := experiment.workdir / "targets" / f"{key}.json").exists() or may_train:
            found.append(100 * kept_json(file, functools.partial(cell.score, seed)))
            print(name, *cell[:3], f"seed {seed}: {found[-1]:.1f}", sep=", ", flush=True)
    return found


def main(given: list[str]) -> None:
    experiment, rows = Experiment(__file__, __doc__, Flags, given), []
    if unknown := set(experiment.flags.sets) - set(SETS):
        raise InputError(f"--sets={min(unknown)}: the choices are {', '.join(SETS)}.")
    for name, (cells, encoder) in SETS.items():
        for cell in cells(read(experiment, name), encoder):
            if found := scores_of(experiment, name, cell):
                mean, error = summary.mean_and_error(found)
                described = {"data": name, "labels": cell.labels, "model": cell.model}
                measured = {"score": round(mean, 2), "stderr": round(error, 2), "runs": len(found)}
                rows.append(described | {"method": cell.method} | measured)
    experiment.save_table("targets", rows)


if __name__ == "__main__":
    runtime.run(main)
