"""A run's metrics as a TensorBoard event file."""

import contextlib
import pathlib
import tempfile
from typing import Any


def events(history: list[dict[str, Any]], wall_time: float) -> bytes:
    """The whole file. SummaryWriter would only append, and a resumed run would double points."""
    # Imported here because protobuf is slow to load and the first step need not wait for it.
    from tensorboardX import RecordWriter, summary  # noqa: PLC0415
    from tensorboardX.proto.event_pb2 import Event  # noqa: PLC0415

    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "events")
        with contextlib.closing(RecordWriter(str(path))) as writer:
            writer.write(
                Event(wall_time=wall_time, file_version="brain.Event:2").SerializeToString()
            )
            for record in history:
                event = Event(wall_time=wall_time, step=record["step"])
                for name, value in record.items():
                    if value is not None and name != "step":
                        event.summary.MergeFrom(summary.scalar(name, value))
                writer.write(event.SerializeToString())
        return path.read_bytes()
