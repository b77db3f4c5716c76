"""The settings that say where and how a run is carried out. They never change its result."""

import dataclasses
from typing import Annotated, TypeVar

import jax

from robust_clip._src import fields
from robust_clip._src.errors import InputError, suggestion
from robust_clip._src.fields import Count, Flag, Must, NonNegative, Seed, Text, Values
from robust_clip.experiment.settings import SETTINGS, known
from robust_clip.runs.recorder import CHECKPOINT_SECONDS
from robust_clip.training import cluster


def _shard(given: object) -> tuple[int, ...]:
    parts = given.replace("/", ":") if isinstance(given, str) else given
    return fields.convert(tuple[int, ...], parts)


Shard = Annotated[
    tuple[int, int],
    Must("I/N, with I from 0 to N - 1", lambda x: len(x) == 2 and 0 <= x[0] < x[1], _shard),
    Flag("I/N: train every Nth run from the Ith."),
]


@dataclasses.dataclass(frozen=True)
class TrainOptions:
    workdir: Annotated[
        Text | None, Flag("The folder, or gs:// URL, that receives the results.")
    ] = None
    checkpoint_seconds: Annotated[NonNegative, Flag("Longest time between checkpoints.")] = (
        CHECKPOINT_SECONDS
    )
    export_labels: Annotated[bool, Flag("Also write labels.csv: true and given labels.")] = False
    quiet: Annotated[bool, Flag("Print no notes and no progress.")] = False
    distributed: Annotated[bool, Flag("Join the other processes of a Slurm job or TPU pod.")] = (
        False
    )
    coordinator_address: Annotated[
        Text | None, Flag("HOST:PORT of process 0, to join them by hand.")
    ] = None
    num_processes: Annotated[Count | None, Flag("How many processes join there.")] = None
    process_id: Annotated[Seed | None, Flag("Which of them this is, from 0.")] = None

    def join(self) -> bool:
        """Joins the other processes of a run, and says whether there are any."""
        place = self.coordinator_address, self.num_processes, self.process_id
        several = self.distributed or any(value is not None for value in place)
        if several and not jax.distributed.is_initialized():
            cluster.join(*place)
        return several

    @property
    def is_silent(self) -> bool:
        """Of several processes, only the first speaks."""
        return self.quiet or not cluster.is_writer()


@dataclasses.dataclass(frozen=True)
class SweepOptions(TrainOptions):
    shard: Shard = (0, 1)
    tune: Annotated[
        tuple[str, ...] | None,
        Must("names of flags separated by colons, or none", all),
        Flag(
            "Flags to choose among on the held-out noisy labels, as in tau:elr_strength. The "
            "report keeps the best run of each method, noise and seed. It needs "
            "--validation_fraction or --validation_data."
        ),
    ] = None


Options = TypeVar("Options", bound=TrainOptions)


def split(declaration: type[Options], given: Values) -> tuple[Options, dict[str, object]]:
    """The options among a command's flags, checked; and the rest, which say what to run."""
    options = fields.settings_of(declaration)
    rest = {name: value for name, value in given.items() if name not in options}
    settings = known(rest)
    if unknown := [name for name in rest if name not in settings]:
        hint = suggestion(unknown[0], [*SETTINGS, *options, "flagfile"])
        raise InputError(f"There is no setting {unknown[0]}.{hint}")
    checked = fields.check(options, {name: given.get(name) for name in options})
    return fields.fill(declaration, checked), rest
