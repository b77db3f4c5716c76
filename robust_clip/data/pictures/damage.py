"""Leaves out the pictures that cannot be read, and names them."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from robust_clip._src.errors import InputError, listing
from robust_clip._src.notes import Caution, Note
from robust_clip.data.dataset import Dataset, Split
from robust_clip.data.pictures.crops import Crop, CroppedRows
from robust_clip.data.pictures.files import Pictures


@dataclasses.dataclass(frozen=True)
class Damage:
    """Which pictures of a streamed split have proved unreadable so far."""

    store: CroppedRows
    rows: np.ndarray

    @staticmethod
    def of(split: Split | None) -> "Damage | None":
        if split is None or not isinstance(split.store, CroppedRows):
            return None
        return Damage(split.store, split.rows)

    def among(self, examples: np.ndarray) -> np.ndarray:
        """For each of these examples, which have been read, whether it failed."""
        return np.isin(self.rows[examples], list(self.store.damaged))

    def names(self) -> list[str]:
        if not self.store.damaged:
            return []
        found = np.array(list(self.store.damaged), int)
        return list(map(str, self.store.pictures_at(found[np.isin(found, self.rows)])))


def readable(split: Split) -> tuple[Split, list[str]]:
    """The split without its damaged pictures, and their names. It opens any not opened before."""
    damage = Damage.of(split)
    if damage is None:
        return split, []
    damage.store.check(split.rows)
    kept = split.take(~damage.among(np.arange(len(split))))
    if not len(kept):
        raise InputError(f"None of these pictures can be read: {listing(damage.names(), 3)}.")
    return kept, damage.names()


def without_damaged(dataset: Dataset) -> Dataset:
    """For a reader of whole sets: the pictures that can be read, as if they were all there are."""
    names: list[str] = []

    def sound(split: Split) -> Split:
        pictures = split.store_as(Pictures)
        tiny = CroppedRows(pictures.files, Crop(1, 1), drafts=True)
        kept, left_out = readable(dataclasses.replace(split, store=tiny))
        names.extend(left_out)
        files = [pictures.files[row] for row in kept.rows]
        return Split.whole(Pictures(pictures.root, files), kept.labels)

    train, test = sound(dataset.train), dataset.test and sound(dataset.test)
    notes = (*dataset.notes, *warnings(names))
    return dataclasses.replace(
        dataset, train=train, test=test, notes=notes, ids=train.store_as(Pictures).ids
    )


def warnings(names: Sequence[str]) -> list[Note]:
    """A note that names some damaged pictures, if there are any."""
    shown = ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
    count = "1 picture" if len(names) == 1 else f"{len(names):,} pictures"
    return [Caution(f"Left out {count} that could not be read: {shown}.")] if names else []
