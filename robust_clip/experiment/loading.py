"""Reads a run's data and makes features of it. The runs of a sweep that ask alike share this."""

import dataclasses
import json
from typing import NamedTuple

import numpy as np

from robust_clip._src.fields import settings_of
from robust_clip.data import sources, split_files, splits
from robust_clip.data.dataset import Dataset
from robust_clip.data.features import pipeline
from robust_clip.data.features.featuriser import Featurised, Featuriser
from robust_clip.data.reading import Reading
from robust_clip.experiment import related_rows
from robust_clip.experiment.related_rows import Related
from robust_clip.experiment.settings import Settings, pretrained_name
from robust_clip.experiment.user_code import Supplied
from robust_clip.experiment.warm_start import WarmStart
from robust_clip.runs.access import Access
from robust_clip.runs.formats import TrainData, TrainDescription

# The settings that decide what features a file becomes. --group may too, which `read` looks into.
READING = (
    *("label", "votes", "clean_label"),
    *(name for name in settings_of(Reading) if name != "group"),
)


class Begun(NamedTuple):
    """How a stored run read its data, which the same command must keep to.

    Attributes:
      data: Its description of that data.
      same_judge: Whether its --judge is also the one that is asked for now.
    """

    data: TrainData
    same_judge: bool


def as_begun(asked: Settings, stored: TrainDescription) -> Begun | None:
    """None unless the stored run was told to read as this one is."""
    then, now, data = stored["config"], asked.to_json(), stored["data"]
    if any(then.get(name) != now[name] for name in READING):
        return None
    if then.get("target") != asked.other_target:
        return None
    was_pretrained = pipeline.restore(data["encoding"], data["example_shape"]).pretrained
    model = pretrained_name(str(then["model"])) if was_pretrained else None
    if model != pretrained_name(asked.model):
        return None
    return Begun(data, then.get("judge") == asked.judge)


class DataRequest(NamedTuple):
    """All that `read` depends on, in a form that a cache can hash.

    Attributes:
      as_given: Whether arrays keep their shape, as --scale=none has it for a user's model.
      target: The value of --target, unless it is `class`.
      pretrained: The NAME of --model=hf:NAME.
      begun: The stored featuriser and its shape, as JSON.
    """

    dataset: str
    test_data: str | None
    validation_data: str | None
    data_dir: str | None
    label: str | None
    votes: str | None
    clean_label: str | None
    init_from: str | None
    reading: Reading
    as_given: bool
    target: str | None
    pretrained: str | None
    begun: str | None

    @staticmethod
    def of(asked: Settings, begun: Begun | None) -> "DataRequest":
        return DataRequest(
            asked.dataset,
            asked.test_data,
            split_files.NONE if asked.validation_fraction else asked.validation_data,
            asked.data_dir,
            asked.label,
            asked.votes,
            asked.clean_label,
            asked.init_from,
            asked.reading,
            asked.scale == "none" and asked.user_model is not None,
            asked.other_target,
            pretrained_name(asked.model),
            json.dumps([begun.data["encoding"], begun.data["example_shape"]]) if begun else None,
        )


@dataclasses.dataclass(frozen=True)
class Loaded:
    """The data of a request.

    Attributes:
      raw: As it was read.
      dataset: As features.
      contents: A hash of those.
      warm_start: Any saved weights.
      access: Who may read the files that it came from.
    """

    raw: Dataset
    dataset: Featurised
    contents: str
    warm_start: WarmStart | None
    access: Access
    _related: dict[object, Related | None] = dataclasses.field(default_factory=dict)

    def related(
        self, first_rows: tuple[int, ...] | None, with_unlabelled: bool = False
    ) -> Related | None:
        """The related rows among the training rows that --first_rows leaves."""
        count = first_rows[0] if first_rows else None
        if (key := (count, with_unlabelled)) not in self._related:
            used = splits.first_rows(self.dataset, count) if count else self.dataset
            if with_unlabelled:
                every = used.train.with_unlabelled(self.unlabelled(first_rows))
                used = dataclasses.replace(used, train=every.in_order())
            self._related[key] = related_rows.find(self.raw, used)
        return self._related[key]

    def unlabelled(self, first_rows: tuple[int, ...] | None) -> np.ndarray:
        """The rows with no label, but for those of weight 0 and those after --first_rows."""
        rows, weights = self.raw.unlabelled, self.dataset.weights
        if first_rows:
            rows = rows[rows < self.dataset.train.rows[first_rows[0] - 1]]
        return rows if weights is None else rows[weights[rows] > 0]


def read(request: DataRequest) -> Loaded:
    source = _value(request.dataset)
    how = request.data_dir, request.label, request.clean_label, request.reading
    separate = split_files.SplitFiles(_value(request.test_data), _value(request.validation_data))
    raw = separate.attach(labelled(request), source, *how)
    warm_start = WarmStart.read(request.init_from) if request.init_from else None
    groups, notes = related_rows.group_columns(raw.with_strata(), request.reading)
    raw = dataclasses.replace(raw, notes=(*raw.notes, *notes))
    reading = dataclasses.replace(request.reading, group=groups)
    if not request.pretrained and (earlier := _table_of(warm_start, raw)):
        dataset = pipeline.featurise_like(earlier, raw, reading)
    else:
        begun = pipeline.restore(*json.loads(request.begun)) if request.begun else None
        if begun and tuple(begun.groups or ()) != groups:
            begun = None  # A column that is a group is no feature.
        dataset = pipeline.featurise(raw, reading, begun, pretrained=request.pretrained)
    if reading.weight:
        dataset = _weighted(dataset, raw, reading)
    dataset = dataclasses.replace(dataset, notes=(*dataset.notes, *separate.on_copies(dataset)))
    files = sources.files_of(source, request.data_dir) if isinstance(source, str) else []
    files += dataset.featuriser.named_files(raw.examples)
    files += separate.files(raw, dataset.featuriser, request.data_dir)
    access = Access.of([*files, *filter(None, [request.votes])])
    return Loaded(raw, dataset, dataset.fingerprint(), warm_start, access)


def labelled(request: DataRequest) -> Dataset:
    """The examples with their labels, which with several annotators are the consensus."""
    data_dir, label, clean_label = request.data_dir, request.label, request.clean_label
    source, reading, as_given = _value(request.dataset), request.reading, request.as_given
    if request.target or not sources.asks_for_votes(label, request.votes):
        how = data_dir, label, clean_label, reading
        return sources.read(source, *how, as_given=as_given, target=request.target)
    from robust_clip.data import votes  # noqa: PLC0415 - pandas is slow to import.

    raw, cast = votes.read(source, data_dir, label, request.votes, reading, clean_label, as_given)
    return votes.agreed(raw, cast) if cast else raw


def _weighted(dataset: Featurised, raw: Dataset, reading: Reading) -> Featurised:
    """With each row's weight, and without the rows whose weight is 0."""
    from robust_clip.data.features import roles  # noqa: PLC0415 - pandas is slow to import.

    weights, notes = roles.row_weights(raw, reading), dataset.notes
    train = dataset.train.take(weights[dataset.train.rows] > 0)
    if count := len(dataset.train) - len(train):
        notes = (*notes, f"Rows left out for having the weight 0: {count:,}.")
    return dataclasses.replace(dataset, train=train, weights=weights, notes=notes)


def has_validation(asked: Settings) -> bool:
    """Whether the run will have a validation split. No examples are read."""
    if asked.validation_fraction or split_files.is_named(asked.validation_data):
        return True
    is_off = asked.validation_data == split_files.NONE
    return not is_off and sources.has_validation(_value(asked.dataset))


def _value(setting: str | None) -> object:
    """The data itself, if it was given in memory."""
    return setting.value if isinstance(setting, Supplied) else setting


def _table_of(warm_start: WarmStart | None, raw: Dataset) -> Featuriser | None:
    """A table's columns must mean to the saved weights what they meant when those were trained."""
    if warm_start is None or warm_start.data is None or raw.layout.kind != "table":
        return None
    earlier = pipeline.restore(warm_start.data["encoding"], warm_start.data["example_shape"])
    if (earlier.layout.target == "tokens") != (raw.layout.target == "tokens"):
        return None  # Lists of words are no ordinary column.
    return earlier if earlier.layout.kind == "table" and not earlier.pretrained else None
