"""What every featuriser has: the one step from what a reader found to a model's inputs.

Each kind has a `fit`, which learns from the training examples, and a `transform`, which treats new
ones in the same way. `to_json` gives the form in which it is stored with a model.
"""

import abc
import dataclasses
import pathlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict

import numpy as np

from robust_clip._src.notes import Note, about
from robust_clip.data import records
from robust_clip.data.dataset import Dataset, Examples, Layout, MixedRows, Rows, Split
from robust_clip.data.datasets import arrays
from robust_clip.data.features.scaling import Scaling
from robust_clip.data.pictures.files import Listed
from robust_clip.data.pictures.pixels import Range
from robust_clip.models.pretrained.hub import Pinned

# Of a list of pictures, which may be millions, this many stand for all.
_SAMPLED_FILES = 4096


@dataclasses.dataclass(frozen=True)
class Column:
    """How one column of a table becomes features.

    Attributes:
      type: Of a "filled" column, the only feature is whether each cell is blank.
      gaps: For a number, whether a second feature says that it is missing.
      unit: For a number, what its cells are measured in, if they say.
      values: For a category, those that have a feature.
      day_first: For a date, whether 01/02 is in February.
    """

    name: str
    type: Literal["number", "category", "date", "filled", "text", "picture"]
    gaps: bool = False
    unit: str = ""
    values: Sequence[str] = ()
    day_first: bool = False

    def to_json(self) -> dict[str, object]:
        stored: dict[str, object] = {"name": self.name, "type": self.type}
        if self.type == "number":
            stored["gaps"] = self.gaps
        if self.unit:
            stored["unit"] = self.unit
        if self.type == "category":
            stored["values"] = list(self.values)
        if self.type == "date":
            stored["day_first"] = self.day_first
        return stored


@dataclasses.dataclass(frozen=True, kw_only=True)
class Featuriser(abc.ABC):
    """Turns examples into vectors [N, D], in which NaN is missing, images or token ids.

    Attributes:
      layout: That of the training data, by which new examples are read.
      shape: That of one example's features.
      dtype: The name of their type.
      sparse: Whether the last of them are held in a sparse matrix.
      input_type: The type in which they reach the model, if they are not standardised.
      columns: Those that are read, if the examples are a table.
      id_column: The column that names each row.
      groups: The columns whose equal values tie rows together. None if none were recorded.
      deep: The values that are black and white, in pictures of over 8 bits a sample.
    """

    layout: Layout
    shape: tuple[int, ...] = ()
    dtype: str | None = None
    sparse: bool = False
    input_type: np.dtype | None = None
    columns: Sequence[Column] = ()
    id_column: str | None = None
    groups: Sequence[str] | None = None
    deep: Range | None = None

    @abc.abstractmethod
    def transform(self, examples: Examples, notes: list[Note], source: str) -> Rows:
        """The features of new examples, which messages call `source`."""

    @property
    def pretrained(self) -> Pinned | None:
        """The model of --model=hf:NAME, if the features are its inputs."""
        return None

    @property
    def window(self) -> int | None:
        """If that model is to label each word, how many pieces it reads at once."""
        return None

    @property
    def scaling(self) -> Scaling | None:
        """How that model expects its inputs. Without one, the scaling is measured on the data."""
        return None

    @property
    def streams(self) -> bool:
        """Whether pictures are decoded a batch at a time, as they are needed."""
        return False

    @property
    def runs_encoder(self) -> bool:
        """Whether some features come from an encoder, whose last digits depend on the machine."""
        return False

    @property
    def has_media(self) -> bool:
        """Whether a column of free text or of pictures is read."""
        return bool(self.names("text") or self.names("picture"))

    def names(self, kind: str) -> list[str]:
        """Those of the columns of one type."""
        return [column.name for column in self.columns if column.type == kind]

    def named_files(self, examples: Examples) -> list[pathlib.Path]:
        """The pictures that a table names, or an even sample of those that a list does."""
        if isinstance(examples, Listed):
            step = 1 + len(examples.files) // _SAMPLED_FILES
            return [examples.files[row] for row in range(0, len(examples.files), step)]
        return [file for file in self.picture_files(examples) if file]

    def picture_files(self, examples: Examples) -> list[pathlib.Path | None]:
        """For each row of a table, the picture that it names. Empty if no column names any."""
        if not self.names("picture"):
            return []
        from robust_clip.data.features import media  # noqa: PLC0415 - pandas is slow to import.

        return media.picture_files(examples, self.columns)

    def to_json(self) -> dict[str, object]:
        """The stored form. The shape is stored beside it, as `example_shape`."""
        stored = self.layout.to_json()
        if self.columns:
            stored["columns"] = [column.to_json() for column in self.columns]
            stored["id"] = self.id_column
        if self.groups is not None:
            stored["groups"] = list(self.groups)
        if self.deep:
            stored["range"] = list(self.deep)
        if self.dtype:
            stored["dtype"] = self.dtype
        if self.sparse:
            stored["sparse"] = True
        if self.input_type is not None:
            stored["input_type"] = records.type_as_text(self.input_type)
        return stored

    @staticmethod
    def _shared_fields(stored: dict[str, Any], shape: Sequence[int]) -> dict[str, Any]:
        """What `to_json` wrote above, for each kind's `from_json`."""
        input_type = stored.get("input_type")
        return {
            "layout": Layout.from_json(stored),
            "shape": tuple(shape),
            "dtype": stored.get("dtype"),
            "sparse": stored.get("sparse", False),
            "input_type": records.type_from_text(input_type) if input_type else None,
            "columns": [Column(**column) for column in stored.get("columns", ())],
            "id_column": stored.get("id"),
            "groups": stored.get("groups"),
            "deep": stored.get("range"),
        }

    def _checked(self, x: Rows, source: str) -> Rows:
        """Refuses features whose type or shape is not that of the training data."""
        if self.input_type is not None or x.dtype.names:
            records.check_type(x.dtype, self.input_type, source)
        if self.input_type is not None and isinstance(x, np.ndarray):
            records.check_integers(x, source)
        arrays.check_shape(x, self.shape, source)
        return x

    def applied_to(self, raw: Dataset, x: Rows, notes: list[Note]) -> "Featurised":
        """The end of every `fit`. `x` is the training features; other splits are transformed."""
        featuriser = dataclasses.replace(
            self,
            shape=x.shape[1:],
            dtype=None if self.pretrained else x.dtype.name,
            sparse=isinstance(x, MixedRows),
            input_type=x.dtype if x.dtype.names else self.input_type,
        )
        return Featurised.from_raw(raw, featuriser, x, featuriser.transform, notes)


class Described(TypedDict):
    """What config.json records, so that new examples can be read and named in the same way."""

    classes: list[str]
    example_shape: list[int]
    train_examples: int
    validation_examples: int
    notes: list[str]
    encoding: dict[str, Any]  # The featuriser. Released files fix this name.


@dataclasses.dataclass(frozen=True)
class Featurised(Dataset):
    """A data set whose stores hold features, and the featuriser that made them."""

    featuriser: Featuriser = dataclasses.field(kw_only=True)

    @staticmethod
    def from_raw(
        raw: Dataset,
        featuriser: Featuriser,
        x: Rows,
        transform: Callable[[Examples, list[Note], str], Rows],
        notes: list[Note],
    ) -> "Featurised":
        """`x` is the training features, and `transform` makes those of the other splits."""

        def transformed(split: Split | None, name: str) -> Split | None:
            if not split:
                return split
            said: list[Note] = []
            store = transform(split.store, said, name)
            notes.extend(about(name, note) for note in said)
            return dataclasses.replace(split, store=store)

        fields: dict[str, Any] = vars(raw) | {
            "train": dataclasses.replace(raw.train, store=x),
            "test": transformed(raw.test, "The test split"),
            "validation": transformed(raw.validation, "The validation split"),
            "notes": (*raw.notes, *notes),
        }
        return Featurised(**fields, featuriser=featuriser)

    def describe(self) -> Described:
        return Described(
            classes=list(self.classes),
            example_shape=list(self.train.example_shape),
            train_examples=len(self.train),
            validation_examples=len(self.validation or ()),
            notes=list(map(str, self.notes)),
            encoding=self.featuriser.to_json(),
        )
