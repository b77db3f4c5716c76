"""The readers. Each has a function `load`, from a `Request` to a `Dataset`. Internal.

`sources.READERS` says which of them reads what.
"""

import dataclasses
import pathlib
from collections.abc import Sequence
from typing import Literal

from robust_clip._src.errors import InputError
from robust_clip.data.dataset import Layout
from robust_clip.data.reading import DEFAULT_READING, Reading

SplitName = Literal["test", "validation"]


@dataclasses.dataclass(frozen=True)
class Request:
    """What a reader is asked for.

    Attributes:
      source: The value of --dataset.
      labelled: If false, the examples are to be predicted for, and need no labels. A reader whose
        data always has them may ignore this.
      layout: For such examples, that of the training data. Otherwise only `as_given` counts.
      columns: For such examples, the columns that the model reads.
      split: If given, the source holds that split of other data, whose `layout` this is. Its labels
        are read as they are written, and are matched with that data's classes afterwards.
      label_names: For such a split, the names that its labels may have, in order of preference.
    """

    source: str
    data_dir: str | None = None
    label: str | None = None
    clean_label: str | None = None
    reading: Reading = DEFAULT_READING
    labelled: bool = True
    layout: Layout = dataclasses.field(default_factory=Layout)
    columns: Sequence[str] = ()
    split: SplitName | None = None
    label_names: Sequence[str] = ()

    @property
    def path(self) -> pathlib.Path:
        return pathlib.Path(self.source).expanduser()

    def refuse_label(self) -> None:
        """For data that has no other labels to choose."""
        if self.label not in (None, "label"):
            raise InputError(f"--label={self.label}: {self.source} has only its own labels.")

    def refuse_clean_label(self) -> None:
        if self.clean_label:
            raise InputError(
                f"--clean_label={self.clean_label}: {self.source} has one set of labels, which is "
                "taken as the clean one. Give your own with --noisy_labels=FILE."
            )
