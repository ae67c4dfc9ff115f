"""TensorBoard event files for a training run."""

import contextlib
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gmsa_jax.core.config import flatten_dict
from gmsa_jax.core.files import is_gcs_path, translate_write_errors

type WriteScalars = Callable[[Mapping[int, Mapping[str, Any]]], None]
"""Takes nested values by step. A list holds one value per layer."""


@contextlib.contextmanager
def open_summary_writer(run_directory: Path, resumed_step: int, is_enabled: bool) -> Iterator[WriteScalars]:
    """Yield a function that writes in the calling thread, so that write errors reach the caller.

    Args:
        run_directory: Its subdirectory `tensorboard` gets the event file.
        resumed_step: TensorBoard discards later steps that an interrupted process wrote.
        is_enabled: If false, the function does nothing.
    """
    if not is_enabled:
        yield lambda values_by_step: None
        return
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.proto.summary_pb2 import Summary

    def write_scalars(values_by_step: Mapping[int, Mapping[str, Any]]) -> None:
        with translate_write_errors(directory):
            for step, values in values_by_step.items():
                scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in _flatten_scalars(values)]
                writer.write_event(Event(wall_time=time.time(), step=step, summary=Summary(value=scalars)))
            writer.flush()

    with translate_write_errors(directory := run_directory / "tensorboard"):
        if not is_gcs_path(directory):
            directory.mkdir(exist_ok=True)
        with contextlib.closing(EventsWriter(f"{directory}/events", f".{uuid.uuid4().hex[:8]}")) as writer:
            start = SessionLog(status=SessionLog.START)
            writer.write_event(Event(wall_time=time.time(), step=resumed_step + 1, session_log=start))
            yield write_scalars


def _flatten_scalars(values: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for key, value in flatten_dict(values).items():
        tag = key.replace(".", "/")
        if isinstance(value, list):
            yield from ((f"{tag}/layer_{index:02}", layer_value) for index, layer_value in enumerate(value))
        elif isinstance(value, int | float) and key != "step":
            yield tag, value
