"""What a user may say of their data that the file itself cannot."""

import dataclasses
from collections.abc import Mapping
from typing import Any

Names = str | tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Hints:
    """Each is a flag of the same name. Several columns are a tuple, or text with colons.

    Attributes:
      encoding: That of a text file.
      header: Whether a table has one. With None it must, and one that looks like data is refused.
      id: Names each row, and is no feature.
      group: Rows that agree in any of these belong together. They are no features.
      ignore: Left out.
      categorical: Categories, whatever they look like.
      weight: How much each row counts.
      encoder: What makes features of text and pictures: auto, none, or a pretrained model.
    """

    encoding: str | None = None
    header: bool | None = None
    id: Names = ()
    group: Names = ()
    ignore: Names = ()
    categorical: Names = ()
    weight: Names = ()
    encoder: str | None = None

    @staticmethod
    def of(settings: Mapping[str, Any]) -> "Hints":
        names = (field.name for field in dataclasses.fields(Hints))
        return Hints(**{name: settings[name] for name in names if settings.get(name) is not None})


NO_HINTS = Hints()
