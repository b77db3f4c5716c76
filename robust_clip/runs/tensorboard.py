"""A run's metrics as a TensorBoard event file."""

import struct
from typing import Any


def events(history: list[dict[str, Any]], wall_time: float) -> bytes:
    """The whole file. It is rewritten, not appended to, so a resumed run doubles no point."""
    # Imported here because protobuf is slow to load and the first step need not wait for it.
    from tensorboardX.proto import event_pb2, summary_pb2  # noqa: PLC0415
    from tensorboardX.record_writer import masked_crc32c  # noqa: PLC0415

    messages = [event_pb2.Event(wall_time=wall_time, file_version="brain.Event:2")]
    for record in history:
        values = [
            summary_pb2.Summary.Value(tag=name, simple_value=value)
            for name, value in record.items()
            if value is not None and name != "step"
        ]
        summary = summary_pb2.Summary(value=values)
        messages.append(event_pb2.Event(wall_time=wall_time, step=record["step"], summary=summary))

    def checked(data: bytes) -> bytes:
        return data + struct.pack("<I", masked_crc32c(data))

    serialized = [message.SerializeToString() for message in messages]
    return b"".join(checked(struct.pack("<Q", len(data))) + checked(data) for data in serialized)
