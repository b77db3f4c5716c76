"""The keywords of `rc.train` and `rc.sweep`, for editors. `make keywords` writes this file."""

from collections.abc import Iterable, Sequence
from os import PathLike
from typing import Generic, Literal, TypedDict, TypeVar

# What may stand in place of one value: None, and in a sweep several values.
Else = TypeVar("Else")
Name = str | int | PathLike[str]


class Keywords(TypedDict, Generic[Else], total=False):
    test_data: object
    validation_data: object
    data_dir: Name | Else
    target: Literal["class", "tags", "tokens", "preference"] | Else
    label: Name | Else
    votes: Name | Else
    clean_label: Name | Else
    encoding: Name | Else
    header: bool | Else
    no_label: Name | Else
    id: Name | Sequence[Name] | Else
    ignore: Name | Sequence[Name] | Else
    group: Name | Sequence[Name] | Else
    weight: Name | Sequence[Name] | Else
    categorical: Name | Sequence[Name] | Else
    text: Name | Sequence[Name] | Else
    encoder: Name | Else
    prefix: Name | Else
    max_length: int | Else
    image_size: int | Else
    positive: Sequence[Name] | Name | Else
    negative: Sequence[Name] | Name | Else
    imbalance: float | Else
    first_rows: Sequence[int] | int | str | Else
    train_size: int | Else
    test_size: int | Else
    unlabelled: bool | Else
    validation_fraction: float | Else
    noise: Name | Else
    noise_rate: float | Else
    noisy_labels: Name | Else
    pi: float | Else
    pi_prime: float | Else
    intact_only: bool | Else
    judge: object
    checked: object
    model: object
    hidden: Sequence[int] | int | str | Else
    dropout: float | Else
    width: int | Else
    mirror: bool | Else
    train_layers: int | Else
    head_rate: float | Else
    warmup_share: float | Else
    init_from: object
    freeze: Sequence[Name] | Name | Else
    scale: Literal["standard", "none"] | Else
    augment: bool | Else
    dtype: Literal["float32", "bfloat16"] | Else
    objective: Literal["accuracy", "ber", "auc"] | Else
    method: object
    label_smoothing: float | Else
    mixup: float | Else
    strong_augment: bool | Else
    consistency: float | Else
    sure_above: float | Else
    forward_warmup: float | Else
    transition: Name | Else
    elr_strength: float | Else
    elr_momentum: float | Else
    elr_mixup: float | Else
    sop_u_rate: float | Else
    sop_v_rate: float | Else
    forget_rate: float | Else
    loss: object
    alpha: float | Else
    barrier_slope: float | Else
    barrier_width: float | Else
    loss_weights: Sequence[float] | float | str | Else
    agce_a: float | Else
    agce_q: float | Else
    logit_delta: float | Else
    logit_tau: float | Else
    flip_rate: float | Else
    asl_power: float | Else
    asl_shift: float | Else
    clip: Literal["none", "global", "per_example", "l", "cl"] | Else
    global_tau: float | Else
    tau: float | Literal["auto"] | Else
    tau_rule: Literal["budget", "plain"] | Else
    calibrate: bool | Else
    optimizer: object
    momentum: float | Else
    learning_rate: float | Else
    weight_decay: float | Else
    l1_penalty: float | Else
    ema: float | Else
    schedule: Literal["constant", "exponential", "step", "cosine", "linear"] | Else
    decay_factor: float | Else
    decay_steps: int | Else
    decay_epochs: Sequence[float] | float | str | Else
    warmup_steps: int | Else
    epochs: int | Else
    max_steps: int | Else
    batch_size: int | Else
    eval_every: int | Else
    example_history: bool | Else
    seed: int | Else
    workdir: Name | None
    checkpoint_seconds: float | None
    export_labels: bool | None
    quiet: bool | None
    distributed: bool | None
    coordinator_address: Name | None
    num_processes: int | None
    process_id: int | None
    flagfile: Name | None


TrainKeywords = Keywords[None]


class SweepKeywords(Keywords[Iterable[object] | None], total=False):
    shard: Sequence[int] | int | str | None
    tune: Sequence[Name] | Name | None
