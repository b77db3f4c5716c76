"""A finished `train` or `fit`, from memory or from its workdir, ready to predict."""

import functools
import io
import os
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated

import numpy as np

from robust_clip import targets
from robust_clip._src.errors import InputError
from robust_clip._src.fields import Flag, one_of
from robust_clip._src.notes import log_notes
from robust_clip.data.dataset import Layout
from robust_clip.data.features import pipeline
from robust_clip.data.features.featuriser import Featuriser
from robust_clip.data.features.scaling import Scaling
from robust_clip.data.reading import DEFAULT_READING, Reading
from robust_clip.experiment import assembly
from robust_clip.experiment.predictions import Predictions
from robust_clip.experiment.settings import Settings
from robust_clip.experiment.user_code import Supplied
from robust_clip.models import MODELS
from robust_clip.models.model import Model, Weights
from robust_clip.reports import exports
from robust_clip.runs import checkpoints, migrations, storage
from robust_clip.runs.access import ANYONE, Access
from robust_clip.runs.formats import FitDescription, Result, TrainDescription
from robust_clip.runs.run_directory import RunDirectory
from robust_clip.training import classifier
from robust_clip.training.classifier import Classifier
from robust_clip.training.loop import Metrics
from robust_clip.training.named_arrays import Arrays, unflatten

if TYPE_CHECKING:
    import pandas as pd

    from robust_clip.fit.ensemble import Ensemble

# Which weights a run can be asked for, and the flags that made it keep them.
WEIGHTS = {
    "last": "",
    "ema": "--ema",
    "selected": "--validation_fraction or --validation_data",
    "selected_ema": "--ema and a validation split",
}
WhichWeights = Annotated[str, one_of(*WEIGHTS), Flag("Which weights of a train run to use.")]


class Run:
    """A trained model and what was measured of it. `rc.train`, `rc.sweep` and `rc.load` give these.

    Attributes:
      result: The final metrics, as in result.json.
      history: A dictionary of metrics for each epoch; for a `fit`, one for each candidate.
      config: Every setting, after defaults, by the name of its flag.
      workdir: Where it is stored, or None.

    >>> x = np.linspace(-1, 1, 60)[:, None]
    >>> y = np.where(x[:, 0] > 0, "high", "low")
    >>> run = rc.train(dataset=(x, y), model="linear", learning_rate=0.3, quiet=True)
    >>> run.predict([[0.8], [-0.8]]).tolist(), run.result["test_accuracy"] > 0.9
    (['high', 'low'], True)
    """

    def __init__(
        self,
        description: TrainDescription | FitDescription,
        result: Result,
        history: list[Metrics],
        model: Supplied | None = None,
        directory: RunDirectory | None = None,
        arrays: Arrays | None = None,
        tables: Mapping[str, str] | None = None,
    ) -> None:
        self.result, self.history, self.config = result, history, description["config"]
        self.workdir = directory.path if directory else None
        self._description, self._data, self._model = description, description["data"], model
        self._arrays, self._tables = arrays, tables or {}
        self._target = targets.of_settings(self.config).of(self._data["classes"])
        self._classifiers: dict[str, Classifier] = {}

    @property
    def classes(self) -> np.ndarray:
        """The labels, in the order of `predict_proba`'s columns, as numbers if they were so."""
        names = self._data["classes"]
        if not Layout.from_json(self._data["encoding"]).text_labels:
            readings: dict[str, Callable[[str], object]] = {
                r"0|-?[1-9]\d{,17}": int,
                r"-?(0|[1-9]\d*)(\.\d*[1-9])?": float,
                "True|False": "True".__eq__,
            }
            for pattern, read in readings.items():
                if all(re.fullmatch(pattern, name) for name in names):
                    return np.array([read(name) for name in names])
        return np.array(names)

    @property
    def variables(self) -> Weights:
        """The last step's `params` and `batch_stats`, for use with the Flax module itself."""
        return self._classifier("last", self._featuriser()).weights

    @functools.cached_property
    def examples(self) -> "pd.DataFrame | None":
        """With `example_history`, a row for each training example; otherwise None."""
        return self._table("examples.csv")

    @functools.cached_property
    def suspects(self) -> "pd.DataFrame | None":
        """The labels, likeliest error first, from `fit` or a method that judges them; or None."""
        table = self._table("suspects.csv")
        return None if table is None else migrations.suspects(table)

    def predict_logits(self, x: object, weights: str = "last") -> np.ndarray:
        """The model's raw outputs, for an array, a DataFrame, or anything that --dataset names.

        They have a column for each class or tag, or for a pair its two rewards. For tokens, each
        sentence has an array [words, classes] of its own, here and in `predict_proba`.
        """
        return self._predictions(x, None, weights).outputs()

    def predict_proba(self, x: object, weights: str = "last") -> np.ndarray:
        """Each class's probability: the softmax of `predict_logits` times the run's `logit_scale`.

        A run whose `calibrated_to` is None has no such scale. After clipping or a symmetric loss,
        its values rank the classes but are not probabilities. A tag's is a sigmoid.
        """
        return self._predictions(x, None, weights).probabilities()

    def predict(self, x: object, weights: str = "last") -> np.ndarray:
        """The likeliest label of each example. `weights` is as for `robust-clip predict`.

        For tags and tokens that is a list, or a row of 0s and 1s if the tags were given so. For a
        pair it is the side that wins, or "tie".
        """
        multi_hot = Layout.from_json(self._data["encoding"]).multi_hot
        return self._predictions(x, None, weights).labels(self.classes, multi_hot)

    def __repr__(self) -> str:
        shown = {k: self.config.get(k) for k in ("dataset", "model", "method", "loss", "clip")}
        shown["test_accuracy"] = self.result.get("test_accuracy")
        return f"Run({', '.join(f'{k}={v!r}' for k, v in shown.items() if v is not None)})"

    @property
    def _access(self) -> Access:
        return RunDirectory(self.workdir).access if self.workdir else ANYONE

    @property
    def _trained(self) -> TrainDescription:
        if self._description["command"] == "fit":
            raise InputError("A fit blends many networks, so it has no one set of variables.")
        return self._description

    def _featuriser(self) -> Featuriser:
        """A new one each time, so that a pretrained model's folder is checked for changes."""
        return pipeline.restore(self._data["encoding"], self._data["example_shape"])

    def _logit_scale(self, weights: str) -> float:
        return self.result.get(f"{_prefix(weights)}logit_scale", 1)

    def _predictions(
        self, x: object, data_dir: str | None, weights: str, reading: Reading = DEFAULT_READING
    ) -> Predictions:
        featuriser = self._featuriser()
        predictor: Classifier | Ensemble
        if self._description["command"] == "fit":
            self._check_kept(weights)
            predictor = self._ensemble
        else:
            predictor = self._classifier(weights, featuriser)
        source = os.fspath(x) if isinstance(x, os.PathLike) else x
        split, notes, ids = pipeline.read_features(source, data_dir, featuriser, reading)
        log_notes(notes)
        scale = self._logit_scale(weights)
        return Predictions(self._target, predictor.logits(split), scale, split.labels, ids)

    def _check_kept(self, weights: str) -> None:
        if weights not in WEIGHTS:
            raise InputError(f"weights must be one of {', '.join(WEIGHTS)}, not {weights!r}.")
        if weights != "last" and f"{weights}_test_accuracy" not in self.result:
            raise InputError(
                f"--weights={weights} needs a model from `train` with {WEIGHTS[weights]}, and "
                f"{self.workdir or 'this run'} has none."
            )

    @functools.cached_property
    def _ensemble(self) -> "Ensemble":
        from robust_clip.fit.ensemble import Ensemble  # noqa: PLC0415 - slow to import.

        assert self.workdir  # A fit always has one.
        return Ensemble.load(self.workdir)

    def _classifier(self, weights: str, featuriser: Featuriser) -> Classifier:
        self._check_kept(weights)
        if weights not in self._classifiers:
            model = self._network(featuriser)
            shapes = classifier.shapes(model, tuple(self._data["example_shape"]))
            if weights == "last":
                found = unflatten(shapes, self._final_arrays())
            else:
                found = unflatten({weights: shapes}, self._final_arrays())[weights]
            self._classifiers[weights] = Classifier(
                model,
                found,
                Scaling.from_json(self._trained["data"]["scaling"]),
                target=self._target,
                threshold=self.result.get(f"{_prefix(weights)}threshold") or 0.0,
            )
        return self._classifiers[weights]

    def _network(self, featuriser: Featuriser) -> Model:
        networks, stored = self._trained["networks"], self.config["model"]
        if self._model is None and stored not in MODELS and not featuriser.pretrained:
            raise InputError(
                f"{self.workdir} was trained with your own model, {stored}, and opening a workdir "
                f"never imports code. Name it again: --model={stored}, or in Python "
                "rc.load(workdir, model=...)."
            )
        lists = {
            name: tuple(value) for name, value in self.config.items() if isinstance(value, list)
        }
        values = {**self.config, **lists, "model": self._model or stored}
        return assembly.model(values, featuriser, self._target, networks)

    def _final_arrays(self) -> Arrays:
        if self._arrays is None:
            saved = checkpoints.restore(self.workdir / "checkpoints") if self.workdir else None
            if saved is None or saved.progress["step"] != self.result["steps"]:
                raise InputError(f"The final checkpoint of {self.workdir} is missing or damaged.")
            self._arrays = saved.arrays
        return self._arrays

    def _table(self, name: str) -> "pd.DataFrame | None":
        import pandas as pd  # noqa: PLC0415 - slow to import.

        text = self._tables.get(name)
        if text is None and self.workdir and (self.workdir / name).exists():
            text = (self.workdir / name).read_text(encoding="utf-8")
        if text is None:
            return None
        written = map(exports.inert, self._data["classes"])
        label_of = dict(zip(written, self.classes.tolist(), strict=True))
        readers: dict[str, Callable[[str], object]] = {"word": exports.uninert, "tag": label_of.get}
        target = self.config.get("target")
        # A tag is present or absent, and a row's list of words' labels is JSON.
        if target != "tags" and (target, name) != ("tokens", "examples.csv"):
            labels = ("given_label", "clean_label", "suggested_label")
            readers = (readers if target else {}) | dict.fromkeys(labels, label_of.get)
        return pd.read_csv(
            io.StringIO(text), converters=readers, keep_default_na=False, na_values=""
        )


def _prefix(weights: str) -> str:
    """What begins the names of these weights' metrics in result.json."""
    return "" if weights == "last" else f"{weights}_"


def load(workdir: str | os.PathLike[str], model: object = None) -> Run:
    """Opens the workdir of a finished `train` or `fit`.

    Args:
      workdir: The folder, or one run's folder within a sweep.
      model: If the run used a model of your own, that model or its `module:name`, in order to
        predict. Code that a workdir merely names is never imported.

    >>> run = rc.load(workdir)  # doctest: +SKIP
    """
    directory = RunDirectory(storage.as_folder(workdir))
    stored = directory.description()
    if stored is None or stored["command"] == "sweep":
        raise InputError(
            f"{directory.path} holds no model. Give the --workdir of a fit or train command, or "
            "one run's folder within a sweep."
        )
    result = directory.result()
    if result is None:
        raise InputError(f"The run in {directory.path} has not finished. Run its command again.")
    named = Settings.of(model=model).user_model
    return Run(stored, result, directory.history(), named, directory)


def predictions_csv(
    run: Run,
    source: str,
    data_dir: str | None = None,
    weights: str = "last",
    reading: Reading = DEFAULT_READING,
) -> str:
    """CSV text with a row for each example, in order: `prediction`, then `p_CLASS` per class."""
    found = run._predictions(source, data_dir, weights, reading)
    return exports.as_csv(found.table(run._data["classes"]))
