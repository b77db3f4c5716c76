"""The one type that every reader returns, and the stores that hold its examples."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Literal,
    NamedTuple,
    Protocol,
    Self,
    TypeAlias,
    TypeVar,
    cast,
    runtime_checkable,
)

import numpy as np

from robust_clip._src.blocks import rows_per_block
from robust_clip._src.errors import InputError
from robust_clip._src.notes import Note
from robust_clip.data import soft_labels
from robust_clip.data.labels import any_of_row
from robust_clip.data.sequences import Sequences
from robust_clip.targets import TARGETS

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

    from robust_clip.data.pictures.files import Pictures
    from robust_clip.data.tables.table import Table

# What a reader finds, before it becomes features.
Examples: TypeAlias = "Rows | Table | Pictures"
# A heading, and a name for each row: an id or a file name.
Ids = tuple[str, Sequence[str]]

MAX_DECODED_BYTES = 8 * 2**30
_FULL_HASH_BYTES = 2**30
_Store = TypeVar("_Store")


@runtime_checkable
class Rows(Protocol):
    """Features, indexed by an array of row numbers: an ndarray, or a reader that streams."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class MixedRows:
    """Dense features followed by sparse ones, in a CSR matrix. A batch of them is dense."""

    dense: np.ndarray
    sparse: "csr_matrix"

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.dense), self.dense.shape[1] + self.sparse.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.dense.dtype

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate([self.dense[rows], self.sparse[rows].toarray()], 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Pairs:
    """Rows of two items each, [rows, 2, ...]. An item that many rows share is stored once.

    Attributes:
      items: The features of the items.
      index: Which of them each row has, [rows, 2].
    """

    items: Rows
    index: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.index.shape, *self.items.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.items.dtype

    @property
    def raw(self) -> bool:
        """Whether reading a row decodes nothing."""
        return isinstance(self.items, np.ndarray | Sequences)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.items[self.index[rows].ravel()].reshape(len(rows), *self.shape[1:])


@dataclasses.dataclass(frozen=True)
class Split:
    """Some rows of a feature store, with their classes. Taking a part copies no features.

    Until a file's examples have become features, the store may be a `Table` or `Pictures`, which
    `store_as` and `Dataset.examples` give.
    """

    store: Rows
    rows: np.ndarray
    labels: np.ndarray

    @staticmethod
    def whole(store: Examples, labels: np.ndarray) -> "Split":
        return Split(cast(Rows, store), np.arange(len(labels)), labels.astype(np.int32))

    @staticmethod
    def labelled(store: Examples, labels: np.ndarray) -> "Split":
        """The rows that have a label; a negative one means none."""
        return Split.whole(store, labels).take(any_of_row(labels >= 0))

    def __len__(self) -> int:
        return len(self.rows)

    def store_as(self, kind: type[_Store]) -> _Store:
        """The store, which the caller knows to be of this kind."""
        assert isinstance(self.store, kind)
        return self.store

    @property
    def example_shape(self) -> tuple[int, ...]:
        return self.store.shape[1:]

    @property
    def example_bytes(self) -> int:
        return math.prod(self.example_shape) * self.store.dtype.itemsize

    def take(self, which: np.ndarray | slice) -> "Split":
        return Split(self.store, self.rows[which], self.labels[which])

    def relabel(self, labels: np.ndarray) -> "Split":
        return Split(self.store, self.rows, labels.astype(np.int32))

    def with_unlabelled(self, rows: np.ndarray) -> "Split":
        """These rows of the store follow its own, with the label -1."""
        none = np.full((len(rows), *self.labels.shape[1:]), -1, self.labels.dtype)
        return Split(self.store, np.r_[self.rows, rows], np.r_[self.labels, none])

    def in_order(self) -> "Split":
        """Sorted as the store has the rows."""
        return self.take(np.argsort(self.rows))

    def features(self, which: np.ndarray | slice) -> np.ndarray:
        return self.store[self.rows[which]]

    @property
    def lengths(self) -> np.ndarray | None:
        """If the examples differ in length, the least that a batch which holds each one needs."""
        store = self.store
        if isinstance(store, Pairs) and isinstance(store.items, Sequences):
            return store.items.batch_lengths[store.index[self.rows]].max(1)
        return store.batch_lengths[self.rows] if isinstance(store, Sequences) else None

    def items(self) -> "Split":
        """The distinct items of its pairs, in their store's order. Other examples are the items."""
        if not isinstance(self.store, Pairs):
            return self
        rows = np.unique(self.store.index[self.rows])
        return Split(self.store.items, rows, np.zeros(len(rows), np.int32))

    def by_length(self) -> np.ndarray:
        """The order in which the examples are read with least padding."""
        lengths = self.lengths
        return np.arange(len(self)) if lengths is None else np.argsort(lengths, kind="stable")

    def trimmed(self, which: np.ndarray) -> "Split":
        """The same examples, filled up only to the length that those in `which` need."""
        if isinstance(pairs := self.store, Pairs):
            items = Split(pairs.items, pairs.index[self.rows[which]].ravel(), self.labels)
            trimmed = items.trimmed(np.arange(len(items))).store
            return Split(Pairs(trimmed, pairs.index), self.rows, self.labels)
        if not isinstance(self.store, Sequences):
            return self
        length = self.store.batch_lengths[self.rows[which]].max()
        return Split(self.store.filled_to(length), self.rows, self.labels)

    def blocks(self) -> Iterator[np.ndarray]:
        """All features in order, a few megabytes at a time."""
        size = rows_per_block(self.example_bytes)
        for start in range(0, len(self), size):
            yield self.features(slice(start, start + size))

    def parts(self) -> tuple["Split", "csr_matrix | None"]:
        """The dense features, and these rows of any sparse ones."""
        if isinstance(self.store, MixedRows):
            return Split(self.store.dense, self.rows, self.labels), self.store.sparse[self.rows]
        return self, None

    def spread(self, count: int) -> "Split":
        """At most `count` rows, evenly spaced."""
        return self.take(np.linspace(0, len(self) - 1, min(count, len(self))).astype(int))


class Unnamed(NamedTuple):
    """The names given to the columns of a table with no header: all, and all but the labels."""

    all: list[str]
    features: list[str]


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a source held its data. A model keeps this, to read new examples in the same way.

    Attributes:
      kind: None for a set that is built in.
      label: The heading of a table's labels.
      text_labels: Whether a caller gave labels as text, so that "1" is to be predicted as text.
      as_given: Whether arrays keep their shape, and are not read as vectors or images.
      channel_added: Whether images had no channel axis of their own.
      target: The value of --target, unless each example has one class.
      multi_hot: Whether tags were given as rows of 0 and 1, so that they are predicted so.
      spaced_tags: Whether spaces separated them. A test file or checks are too few to tell by.
    """

    kind: Literal["table", "array", "images"] | None = None
    label: str | None = None
    unnamed: Unnamed | None = None
    text_labels: bool = False
    as_given: bool = False
    channel_added: bool = False
    target: str | None = None
    multi_hot: bool = False
    spaced_tags: bool = False

    def to_json(self) -> dict[str, object]:
        stored = {name: value for name, value in vars(self).items() if value}
        return stored | ({"unnamed": self.unnamed._asdict()} if self.unnamed else {})

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Layout":
        """From a featuriser's stored form, which has these keys among others."""
        own = {f.name: stored[f.name] for f in dataclasses.fields(Layout) if f.name in stored}
        if "unnamed" in own:
            own["unnamed"] = Unnamed(**own["unnamed"])
        return Layout(**own)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Examples and their labels. Each split's store holds every row, labelled or not.

    From a reader, a store holds `Examples`. In the subclass `Featurised`, it holds features.

    Attributes:
      train: The training examples, labelled by index into `classes`, or as `layout.target` has it.
      test: The source's own test split, if it has one.
      classes: The name of each class or tag. Of two classes, the second is the positive one.
      notes: Every choice made in reading, in sentences for the user.
      ids: Those of the rows of the training store.
      noisy_labels: If the source has true labels too, `train` holds those, and this the given
        class of each row of the training store.
      groups: Codes for the rows of that store. Rows with one code, other than -1, belong together.
      weights: How much each of those rows counts.
      perfect: The features that predict the labels alone, as a message would name them.
      validation: The examples that choose among epochs and settings, if some came with the data.
      unseen_classes: How many of the last classes only a separate test or validation file has.
      soft_labels: If the labels give each class a share, those of each row of the training store.
    """

    train: Split
    test: Split | None
    classes: tuple[str, ...]
    notes: tuple[Note, ...] = ()
    layout: Layout = Layout()
    ids: Ids | None = None
    noisy_labels: np.ndarray | None = None
    groups: tuple[np.ndarray, ...] = ()
    weights: np.ndarray | None = None
    perfect: tuple[str, ...] = ()
    validation: Split | None = None
    unseen_classes: int = 0
    soft_labels: np.ndarray | None = None

    @staticmethod
    def of(
        store: Examples,
        labels: np.ndarray,
        classes: tuple[str, ...],
        notes: Sequence[Note],
        layout: Layout,
        ids: Ids | None = None,
        test: Split | None = None,
    ) -> "Dataset":
        return Dataset(Split.labelled(store, labels), test, classes, tuple(notes), layout, ids)

    @staticmethod
    def without_labels(store: Examples, notes: Sequence[Note]) -> "Dataset":
        return Dataset(Split.whole(store, np.zeros(0)), None, (), tuple(notes))

    @property
    def examples(self) -> Examples:
        """The training store, as a reader gave it."""
        return self.train.store

    @property
    def unlabelled(self) -> np.ndarray:
        """The rows of the training store that have no class."""
        return np.setdiff1d(np.arange(self.train.store.shape[0]), self.train.rows)

    def given_labels(self) -> np.ndarray:
        """A new array of each stored row's class as it was given, or -1 if it has none."""
        train, noisy = self.train, self.noisy_labels
        given = np.full((train.store.shape[0], *train.labels.shape[1:]), -1, np.int32)
        given[train.rows] = train.labels if noisy is None else noisy[train.rows]
        return given

    def with_truth(self, truth: np.ndarray, source: str) -> "Dataset":
        """Takes the present labels as noisy, given the true class of each row of the store."""
        train, noisy = self.train, np.full(truth.shape, -1, np.int32)
        lacking = any_of_row((truth[train.rows] < 0) & (train.labels >= 0))
        if (missing := train.rows[lacking]).size:
            raise InputError(f"{source} has no label in row {missing[0]}; scoring needs them all.")
        noisy[train.rows] = train.labels
        return dataclasses.replace(self, train=train.relabel(truth[train.rows]), noisy_labels=noisy)

    def with_labels(self, change: Callable[[Split], np.ndarray]) -> Self:
        """With the labels that `change` gives for each split, and for any noisy labels."""
        train, noisy = self.train, self.noisy_labels
        test, validation = (s and s.relabel(change(s)) for s in (self.test, self.validation))
        return dataclasses.replace(
            self,
            train=train.relabel(change(train)),
            test=test,
            validation=validation,
            noisy_labels=None if noisy is None else change(Split.whole(train.store, noisy)),
        )

    def with_strata(self) -> Self:
        """With one class for each example, for what looks at how the columns go with the labels."""
        if self.layout.target is None:
            return self
        target = TARGETS[self.layout.target].of(self.classes)
        return self.with_labels(lambda split: target.strata(split.labels))

    def with_shares(self, shares: np.ndarray | None) -> "Dataset":
        """With any soft labels that a reader found, whose columns are the classes 0, 1, ..."""
        if shares is None:
            return self
        codes = [self.classes.index(name) for name in soft_labels.names(shares)]
        found = soft_labels.regrouped(shares, codes, len(self.classes))
        return dataclasses.replace(self, soft_labels=found)

    def shares_under(self, codes: Sequence[int], count: int) -> np.ndarray | None:
        """Any soft labels, once class k has become `codes[k]` of `count` classes, or -1 none."""
        shares = self.soft_labels
        return None if shares is None else soft_labels.regrouped(shares, codes, count)

    def fingerprint(self) -> str:
        """A hash of the contents. Of a very large split it covers all labels and 4,096 rows."""
        digest = hashlib.sha256(repr(self.classes).encode())
        for split in filter(None, (self.train, self.test, self.validation)):
            if split is self.validation:  # The same rows as a test split would be other data.
                digest.update(b"validation")
            digest.update(repr(split.example_shape).encode() + split.labels.tobytes())
            split, sparse = split.parts()
            for array in () if sparse is None else (sparse.indptr, sparse.indices, sparse.data):
                digest.update(array.astype(np.float32).data)
            # A store that decodes each row is too slow to read whole.
            quick = isinstance(split.store, np.ndarray) or (
                getattr(split.store, "raw", False)
                and len(split) * split.example_bytes <= _FULL_HASH_BYTES
            )
            if undecoded := getattr(split.store, "undecoded", None):
                for row in split.spread(4096).rows:
                    digest.update(undecoded(row))
                continue
            for block in (split if quick else split.spread(4096)).blocks():
                digest.update(np.ascontiguousarray(block).tobytes())
        return digest.hexdigest()


def check_decoded_size(source: object, size: int, limit: int = MAX_DECODED_BYTES) -> None:
    if size > limit:
        raise InputError(
            f"{source} would take {size / 2**30:,.1f} GiB once decoded; the limit is "
            f"{limit / 2**30:g} GiB. `train` can stream larger data from a folder of .npy files."
        )
