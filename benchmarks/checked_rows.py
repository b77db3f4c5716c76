"""What a few checked rows gain: for a linear model on frozen features, `fit`, and fine-tuning.

Our linear model has the weight decay that suits the true labels on held-out training rows. Each
rival, the best command without checks, and the model of the true labels get their best setting in
hindsight, on the test set of the first two draws. Each run's result is kept, so the script resumes.
It needs the `benchmark` extra.
"""

import dataclasses
import functools
import io
import json
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import checked_rivals as rivals
import checked_sets
import numpy as np
import pandas as pd
from checked_figure import OURS, REPLACED, TRUE, WITHOUT, draw_figure
from checked_sets import Checking, Problem
from noise_runs import NotRunError
from scripting import Experiment, TrainingFlags
from sklearn.metrics import average_precision_score, f1_score

import robust_clip as rc
from robust_clip._src.fields import Count, Flag, Text
from robust_clip.cli import runtime
from robust_clip.data import sources
from robust_clip.data.features import encoders, pipeline
from robust_clip.data.reading import Reading
from robust_clip.experiment import loading, task, train
from robust_clip.experiment.settings import Settings
from robust_clip.fit import cross_validation, learning
from robust_clip.reports import pages
from robust_clip.runs import storage

Row = dict[str, Any]
TARGET_SETS = ("agnews", "music", "yoruba", "cifar10n worst")
DECAYS = (0, 0.003, 0.03, 0.3, 3, 30)
_NONE, _MAIN = Checking(0), Checking(200)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(TrainingFlags):
    parts: Annotated[Text, Flag("Which to run.")] = "linear,fit,fine-tuning"
    datasets: Annotated[Text | None, Flag("Which to run, with commas; default all.")] = None
    draws: Annotated[Count, Flag("Of the checks.")] = 10
    fit_draws: Annotated[Count, Flag("The same, for `fit` with other than 200 right checks.")] = 3
    peer: Annotated[bool, Flag("With --nopeer, cleanlab is left out.")] = True


@dataclasses.dataclass(frozen=True)
class Cells:
    """The runs of one part on one data set."""

    experiment: Experiment[Flags]
    part: str
    name: str
    case: Problem

    def kept(self, key: Sequence[object], run: Callable[[], Any]) -> Any:
        path = self.experiment.workdir / "checked" / self.part / self.name / f"{key}.json"
        if not path.exists():
            if not self.experiment.flags.train:
                raise NotRunError
            storage.write(path, json.dumps(run()))
        return json.loads(path.read_text())

    def draws(self, checking: Checking, method: str = OURS) -> range:
        """The suspects are the same in every draw, and without checks only the seed changes."""
        flags = self.experiment.flags
        is_few = not checking.rows or checking.way == "suspects"
        is_few |= self.part == "fine-tuning" and method != OURS
        most = 3 if is_few else flags.fit_draws if self.part == "fit" and checking != _MAIN else 99
        return range(1 if self.experiment.quick else min(most, flags.draws))

    def checkings(self) -> list[Checking]:
        if self.experiment.quick:
            return [Checking(20)]
        counts = (200, 20, 50, 1000)[: 4 if len(self.case.labels) > 2000 else 3]
        ways = [Checking(count, way) for way in ("random", "wrong") for count in counts]
        return [*ways, Checking(200, "suspects")]

    def best(
        self, method: str, checking: Checking, run: Callable[..., float], settings: Sequence[Any]
    ) -> Row:
        """The method at the best of its settings, which are in order if they are numbers."""

        def score(setting: object, draw: int) -> float:
            def once() -> float:
                return run(self.case, self.case.checks(checking, draw), draw, setting)

            return self.kept([method, *checking, setting, draw], once)

        draws = self.draws(checking, method)
        chosen = max(settings, key=lambda setting: sum(score(setting, d) for d in draws[:2]))
        found = self.row(method, checking, [{"accuracy": score(chosen, d)} for d in draws])
        return found | {"setting": chosen}

    def row(self, method: str, checking: Checking, scores: list[Row]) -> Row:
        table = pd.DataFrame(scores).reindex(columns=["accuracy", "ap", "f1", "calibration_error"])
        named = {"part": self.part, "dataset": self.name, "checks": checking.rows}
        named |= {"way": checking.way, "method": method, "setting": None, "draws": len(table)}
        return named | {"error": round(table.accuracy.sem(), 2), **table.mean().round(3)}


def linear(cells: Cells) -> Iterator[Row]:
    case, decays = cells.case, (0.03,) if cells.experiment.quick else DECAYS

    def on_truth(case: Problem, _: object, seed: int, decay: float) -> float:
        return rivals.accuracy(rivals.train(case, case.truth, seed, decay))

    yield cells.best(TRUE, _NONE, on_truth, decays)
    commands = [
        cells.best(REPLACED, _NONE, rivals.replaced, [(command, decay) for decay in decays])
        for command in rivals.COMMANDS
    ]
    yield max(commands, key=lambda row: row["accuracy"]) | {"method": WITHOUT}
    settings = [row["setting"] for row in commands]
    start = functools.cache(lambda: rivals.train(case, case.labels, 0, settings[0][1]))

    def on_held_out_truth(decay: float) -> float:
        flags: Row = rivals.RECIPE | {"weight_decay": decay}
        return rivals.accuracy(rc.train((case.x, case.truth), **flags))

    decay = cells.kept(["decay"], lambda: max(decays, key=on_held_out_truth))

    def ours(checking: Checking, draw: int) -> Row:
        run = rivals.train(case, case.labels, draw, decay, checked=case.checks(checking, draw))
        error = run.result["test_calibration_error"]
        return {"accuracy": rivals.accuracy(run), "calibration_error": error}

    others: dict[str, tuple[Callable[..., float], Sequence[float]]] = {
        "The checks alone": (rivals.alone, (*decays, 300)),
        "Fine-tuning on them": (
            lambda *run: rivals.afterwards(*run, start()),  # type: ignore[call-arg]
            (1e-6, 1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 1e-1)[-len(decays) - 2 :],
        ),
        "Gold loss correction": (
            lambda *run: rivals.gold_loss(*run, start()),  # type: ignore[call-arg]
            decays,
        ),
    }
    if cells.experiment.flags.peer:
        others["cleanlab"] = rivals.cleanlab, (1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1, 10, 100)
    for checking in cells.checkings():
        scores = [
            cells.kept([OURS, *checking, draw], functools.partial(ours, checking, draw))
            for draw in cells.draws(checking)
        ]
        yield cells.row(OURS, checking, scores) | {"setting": decay}
        yield cells.best(REPLACED, checking, rivals.replaced, settings)
        if checking.way == "random" and (cells.name in TARGET_SETS or cells.experiment.quick):
            yield from (cells.best(name, checking, *rival) for name, rival in others.items())


def fit(cells: Cells) -> Iterator[Row]:
    """Its first stage is the fit to the replaced labels, so one run gives both rows."""
    case = cells.case

    def both(labels: np.ndarray, checking: Checking, draw: int) -> list[Row]:
        checks, checked = case.checks(checking, draw), np.full(len(labels), -1)
        checked[list(checks)] = list(checks.values())
        raw = sources.read(case.data(np.where(checked < 0, labels, checked)))
        dataset = pipeline.featurise(raw, Reading(encoder="auto"), audit=True)
        first = cross_validation.fit(cross_validation.Material.of(dataset), "accuracy", draw, None)

        def cross_validate(material: cross_validation.Material, stage: str) -> Any:
            return cross_validation.fit(material, "accuracy", draw, None) if stage else first

        found, unchecked = [], checked < 0
        for teach in (False, True):
            learnt = learning.learn(dataset, labels, checked, cross_validate, teach)
            assert dataset.test
            right = learnt.final.model.logits(dataset.test).argmax(1) == case.y_test
            found.append({"accuracy": 100 * right.mean()})
            if (wrong := (labels != case.truth)[unchecked]).any():
                found[-1]["ap"] = average_precision_score(wrong, learnt.audit.scores[unchecked])
                found[-1]["f1"] = f1_score(wrong, learnt.audit.flagged[unchecked])
        return found

    plan = [((TRUE,), case.truth, _NONE), ((WITHOUT,), case.labels, _NONE)]
    usual = [one for one in cells.checkings() if one.way != "wrong" or one.rows == 200]
    for methods, labels, checking in plan + [((REPLACED, OURS), case.labels, one) for one in usual]:
        scores = [
            cells.kept([methods, *checking, draw], functools.partial(both, labels, checking, draw))
            for draw in cells.draws(checking)
        ]
        for place, method in enumerate(methods):
            yield cells.row(method, checking, [pair[place] for pair in scores])


def fine_tuning(cells: Cells) -> Iterator[Row]:
    """The recipe of fine_tuning.py. All runs share one pass through the frozen layers."""
    case, read = cells.case, functools.lru_cache(1)(loading.read)
    recipe: Row = {"model": f"hf:{encoders.ENGLISH}", "train_layers": 2, "max_length": 64}
    recipe |= {"dataset": Settings.of(dataset=case.data(case.labels)).dataset, "eval_every": 5}
    commands: dict[str, Row] = rivals.COMMANDS | {
        "judge": {"judge": encoders.ENGLISH},
        "GCE, 0.7": {"loss": "gce"},
    }

    def run(labels: np.ndarray, seed: int, **flags: Any) -> float:
        np.save(buffer := io.BytesIO(), labels)
        storage.write(path := cells.experiment.workdir / "labels.npy", buffer.getvalue())
        asked = Settings.of(**recipe, noisy_labels=str(path), seed=seed, group="none", **flags)
        return rivals.accuracy(train.train(task.prepare(asked, read), None))

    def replaced(case: Problem, checks: rivals.Checks, seed: int, command: str) -> float:
        return run(case.mended(checks), seed, **commands[command])

    yield cells.best(TRUE, _NONE, lambda case, _, seed, __: run(case.truth, seed), [None])
    yield (without := cells.best(REPLACED, _NONE, replaced, list(commands))) | {"method": WITHOUT}
    yield cells.best(
        OURS, _MAIN, lambda case, c, seed, _: run(case.labels, seed, checked=c), [None]
    )
    yield cells.best(REPLACED, _MAIN, replaced, [without["setting"]])


def gaps(table: pd.DataFrame) -> list[Row]:
    """For each part and data set: the share of the gap that 200 checks close; the worst cell."""
    rows = []
    for (part, name), own in table.groupby(["part", "dataset"], sort=False):
        accuracy = own.set_index(["method", "checks", "way"]).accuracy.sort_index()
        if (OURS, *_MAIN) not in accuracy:
            continue
        # The gap starts from our best command, which for `fit` may be a linear one.
        parts = ("linear", "fit") if part == "fit" else (part,)
        start = table[table.part.isin(parts) & (table.dataset == name) & (table.method == WITHOUT)]
        low, high, ours = start.accuracy.max(), accuracy[TRUE].item(), accuracy[OURS, *_MAIN]
        lead = (accuracy[OURS] - accuracy.get(REPLACED, np.nan)).dropna()
        rows.append(
            {"part": part, "dataset": name, "without": low, "ours": ours, "true": high}
            | {"closed": round(100 * (ours - low) / (high - low))}
            | {"least_lead": round(lead.min(), 2), "at": "{} {}".format(*lead.index[lead.argmin()])}
        )
    return rows


def every_cell(
    experiment: Experiment[Flags],
) -> Iterator[tuple[Callable[..., Iterator[Row]], Cells]]:
    flags, folder = experiment.flags, pathlib.Path(experiment.flags.data_dir or "data")
    if experiment.quick:
        yield linear, Cells(experiment, "linear", "toy", checked_sets.toy().frozen)
        yield fit, Cells(experiment, "fit", "toy", checked_sets.toy())
        return
    asked = flags.datasets.split(",") if flags.datasets else None
    sets = {"linear": (*checked_sets.DESIGN, *checked_sets.SET_ASIDE), "fit": TARGET_SETS}
    for part in flags.parts.split(","):
        for name in sets.get(part, ("agnews",)):
            if asked and name not in asked:
                continue
            if part == "fine-tuning":
                case = checked_sets.problem(folder, name, 3000, 2000)
                yield fine_tuning, Cells(experiment, part, name, case)
            elif part == "fit":
                yield fit, Cells(experiment, part, name, checked_sets.problem(folder, name))
            else:
                yield (
                    linear,
                    Cells(experiment, part, name, checked_sets.problem(folder, name).frozen),
                )


def main(arguments: list[str]) -> None:
    experiment, rows = Experiment(__file__, __doc__, Flags, arguments), []
    for part, cells in every_cell(experiment):
        try:
            for row in part(cells):
                rows.append(row)
                print(*row.values(), flush=True)
        except NotRunError:
            print(f"{cells.part} on {cells.name} is not finished.")
    if not rows:
        return
    experiment.save_table("checked_rows", rows)
    if summary := gaps(table := pd.DataFrame(rows)):
        experiment.save_table("checked_rows_summary", summary)
    shown = table[(table.part == "linear") & table.dataset.isin([*TARGET_SETS, "toy"])]
    if len(shown):
        with pages.style():
            experiment.save_figure("checked_rows", draw_figure(shown))


if __name__ == "__main__":
    runtime.run(main)
