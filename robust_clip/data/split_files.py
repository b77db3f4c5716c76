"""--test_data and --validation_data: splits that are kept apart from the training data.

Each is read as --dataset is, and its labels are matched by name with the training data's classes.
It changes nothing in how the training data is read, or in the featuriser that is fitted to that.
A class that only it has is added, so the model gets an output that no training row asks for.
"""

import dataclasses
import pathlib
from collections.abc import Sequence

import numpy as np

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Caution, Note, about
from robust_clip.data import list_labels, no_label, soft_labels, sources
from robust_clip.data.dataset import Dataset, MixedRows, Split
from robust_clip.data.datasets import Request, SplitName
from robust_clip.data.features.featuriser import Featurised, Featuriser
from robust_clip.data.labels import UNLABELLED, class_of
from robust_clip.data.names import MISSING, fold, tidy, unpadded
from robust_clip.data.pictures.files import Pictures
from robust_clip.data.reading import DEFAULT_READING, Reading
from robust_clip.data.sequences import Sequences

# The values of --validation_data that name no file: the data's own x_val and y_val, and nothing.
OWN, NONE = "auto", "none"


@dataclasses.dataclass(frozen=True)
class SplitFiles:
    """What the two flags say. Each is a name, a path, data that is in memory, or None.

    Attributes:
      test: It takes the place of any test split that the data has.
      validation: None means the same as OWN.
    """

    test: object = None
    validation: object = None

    def attach(
        self,
        dataset: Dataset,
        source: object,
        data_dir: str | None = None,
        label: str | None = None,
        clean_label: str | None = None,
        reading: Reading = DEFAULT_READING,
    ) -> Dataset:
        """The data set with these splits. The other arguments are those that it was read with."""
        named = self._named()
        if "validation" not in named and sources.has_validation(source):
            if _is_word(self.validation, NONE):
                dataset = _noted(dataset, ["These arrays are not used: x_val, y_val."])
            else:
                named["validation"] = source
        if "test" in named and dataset.test:
            dataset = _noted(dataset, ["--test_data takes the place of the data's own test split."])
        for split, file in named.items():
            # True labels score a model if there are any, but only the given ones may choose it.
            wanted = (clean_label, label) if split == "test" else (label or "label", clean_label)
            names = tuple(dict.fromkeys(filter(None, (*wanted, "label"))))
            request = Request(
                "", data_dir, reading=reading, layout=dataset.layout, split=split, label_names=names
            )
            try:
                found = sources.read_split(file, request)
                dataset = _with_split(dataset, split, found, file, reading)
            except InputError as error:
                if split in self._named():
                    raise
                raise InputError(
                    f"{error} To leave x_val out, add --validation_data=none."
                ) from error
        return dataset

    def files(
        self, raw: Dataset, featuriser: Featuriser, data_dir: str | None
    ) -> list[pathlib.Path]:
        """All that was read for these splits of `raw`, whose permissions the results follow."""
        found = []
        for split, file in self._named().items():
            found += sources.files_of(file, data_dir) if isinstance(file, str) else []
            store = getattr(raw, split).store
            if not (isinstance(store, Pictures) and featuriser.names("picture")):
                found += featuriser.named_files(store)
        return found

    def on_copies(self, dataset: Featurised) -> list[Note]:
        """A warning for each of these splits that repeats training rows more than chance would."""
        train = dataset.train
        # Streamed data would take as long to read through as an epoch does.
        if not self._named() or not isinstance(
            train.items().store, np.ndarray | MixedRows | Sequences
        ):
            return []
        if train.store.dtype.names:
            return []
        from robust_clip.data.features import grouping  # noqa: PLC0415 - SciPy is slow to import.

        known, counts = np.unique(grouping.digests(*train.parts()), return_counts=True)
        # Where features take few values, new rows match as often as the training rows do.
        by_chance = counts[counts > 1].sum() / len(train)
        notes: list[Note] = []
        for name in self._named():
            split: Split = getattr(dataset, name)
            if isinstance(store := split.store, Sequences):  # Sentences fill up to their longest.
                split = dataclasses.replace(split, store=store.filled_to(train.example_shape[0]))
            copies = split.rows[np.isin(grouping.digests(*split.parts()), known)]
            if len(copies) > 2 * by_chance * len(split):
                notes.append(
                    Caution(
                        f"{len(copies):,} of the {len(split):,} rows of --{name}_data are copies "
                        f"of training rows, so its scores may be too high: rows {listing(copies)}."
                    )
                )
        return notes

    def _named(self) -> dict[SplitName, object]:
        given: dict[SplitName, object] = {"test": self.test, "validation": self.validation}
        return {split: file for split, file in given.items() if is_named(file)}


def is_named(value: object) -> bool:
    """Whether a value of one of the two flags is data to read."""
    return value is not None and not _is_word(value, OWN, NONE)


def _is_word(value: object, *words: str) -> bool:
    return isinstance(value, str) and value in words


def _noted(dataset: Dataset, notes: Sequence[Note]) -> Dataset:
    return dataclasses.replace(dataset, notes=(*dataset.notes, *notes))


def _with_split(
    dataset: Dataset, name: SplitName, found: Dataset, file: object, reading: Reading
) -> Dataset:
    source, split = file if isinstance(file, str) else f"{name}_data", found.test or found.train
    if dataset.layout.target:
        return _with_lists(dataset, name, found, source)
    blanks = {tidy(reading.no_label)} if reading.no_label else set()
    if found.classes == (no_label.USUAL,):  # As a competition withholds its answers.
        blanks |= {no_label.USUAL} - set(dataset.classes)
    classes, notes = list(dataset.classes), list(found.notes)
    codes = np.array([_class(text, dataset.classes) for text in found.classes], np.int32)
    for index, text in enumerate(found.classes):
        if codes[index] >= 0 and text != (known := classes[codes[index]]):
            notes.append(f"The label {text!r} is read as {known!r}.")
        elif codes[index] < 0 and text not in blanks and fold(text) not in MISSING:
            codes[index] = len(classes)
            classes.append(text)
    split = split.relabel(codes[split.labels]).take(codes[split.labels] >= 0)
    if not len(split):
        raise InputError(
            f"{source} has no labels, so it cannot be the {name} split. To get a model's "
            "predictions for it, use `predict`."
        )
    if (count := np.count_nonzero(split.labels >= len(dataset.classes))) > 0:
        problem = (
            f"{count:,} of the {len(split):,} {name} labels in {source} are not among the training "
            f"data's classes ({listing(map(repr, dataset.classes))}): "
            f"{listing(map(repr, classes[len(dataset.classes) :]))}."
        )
        if 2 * count > len(split):
            raise InputError(f"{problem} Classes are matched by name, so write them alike.")
        notes.append(Caution(f"{problem} A model cannot learn them, so they count as its errors."))
    if blank := split.store.shape[0] - len(split):
        notes.append(f"Rows left out of the {name} split for having no label: {blank:,}.")
    return dataclasses.replace(
        _noted(dataset, [about(source, note) for note in notes]),
        classes=tuple(classes),
        unseen_classes=dataset.unseen_classes + len(classes) - len(dataset.classes),
        soft_labels=dataset.shares_under(range(len(dataset.classes)), len(classes)),
        test=split if name == "test" else dataset.test,
        validation=split if name == "validation" else dataset.validation,
    )


def _with_lists(dataset: Dataset, name: SplitName, found: Dataset, source: str) -> Dataset:
    """As `_with_split`, for tags, words and pairs."""
    split, notes, known = found.test or found.train, list(found.notes), dataset.classes
    codes = np.array([class_of(text, known) for text in found.classes], np.int32)
    if found.layout.multi_hot and dataset.layout.multi_hot and found.classes[0] == "0":
        codes = np.arange(len(codes), dtype=np.int32)  # Columns with no names go by their order.
    unknown = [text for text, code in zip(found.classes, codes, strict=True) if code < 0]
    if dataset.layout.multi_hot != found.layout.multi_hot and unknown:
        raise InputError(f"Only one of {source} and the training data has its tags as 0s and 1s.")
    if found.layout.multi_hot and len(found.classes) != len(known):
        raise InputError(
            f"{source} has {len(found.classes)} tags in a row, and the training data {len(known)}."
        )
    if unknown:
        problem = (
            f"{source} has labels that the training data ({listing(map(repr, known))}) lacks: "
            f"{listing(map(repr, unknown))}."
        )
        if 2 * len(unknown) > len(found.classes):
            raise InputError(f"{problem} They are matched by name, so write them alike.")
        notes.append(Caution(f"{problem} A model cannot learn them, so they count as its errors."))
    codes[codes < 0] = len(known) + np.arange(len(unknown))
    classes = (*known, *unknown)
    if dataset.layout.target == "tags":
        dataset = dataset.with_labels(lambda s: np.pad(s.labels, [(0, 0), (0, len(unknown))]))
        labels = np.zeros((len(split), len(classes)), np.int32)
        for column, code in enumerate(codes):  # Two spellings may be one tag.
            labels[:, code] = np.where(labels[:, code] == 1, 1, split.labels[:, column])
    else:
        labels = np.where(split.labels < 0, UNLABELLED, codes[split.labels])
    if dataset.layout.target == "tokens":
        list_labels.check_marks(classes, f"{source}, with the training data,")
    split = split.relabel(labels)
    return dataclasses.replace(
        _noted(dataset, [about(source, note) for note in notes]),
        classes=classes,
        unseen_classes=dataset.unseen_classes + len(unknown),
        test=split if name == "test" else dataset.test,
        validation=split if name == "validation" else dataset.validation,
    )


def _class(text: str, classes: Sequence[str]) -> int:
    """As `class_of`. A spreadsheet may also have dropped the zeros from `007` in one file only."""
    if (found := class_of(text, classes)) != UNLABELLED:
        return found
    if (shares := soft_labels.numbers(text)) and sorted(shares)[-2:] == [0, 1] and sum(shares) == 1:
        text = str(shares.index(1))  # One-hot, beside the soft labels of the training data.
    near = [index for index, name in enumerate(classes) if unpadded(name) == unpadded(text)]
    return near[0] if len(near) == 1 else UNLABELLED
