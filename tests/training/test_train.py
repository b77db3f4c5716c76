import json
import math

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import robust_clip as rc
from robust_clip._src.errors import DivergenceError, InputError
from robust_clip.data.dataset import Dataset, Split
from robust_clip.data.features import pipeline
from robust_clip.experiment import defaults, task, train
from robust_clip.experiment.settings import Settings
from robust_clip.targets import Classes
from robust_clip.training import devices, feed, loop, optimizers, step

CE = rc.losses.cross_entropy()


def history(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_cl_clipping_gains_ten_points_on_noisy_digits(command, tmp_path):
    flags = {"noise_rate": 0.4, "epochs": 200, "eval_every": 200, "tau": "2,auto"}
    command("sweep", dataset="digits", clip="none,cl", workdir=tmp_path, **flags)
    plain, clipped = (
        history(tmp_path / n)[-1] for n in ("clip=none,seed=0", "clip=cl,tau=2,seed=0")
    )
    assert clipped["test_accuracy"] > plain["test_accuracy"] + 0.1
    assert clipped["train_accuracy_corrupted"] < 0.2 < 0.9 < plain["train_accuracy_corrupted"]
    automatic = history(tmp_path / "clip=cl,tau=auto,seed=0")
    assert automatic[-1]["test_accuracy"] > clipped["test_accuracy"] - 0.02
    assert automatic[0]["tau"] > 5 > automatic[-1]["tau"] >= 1
    assert plain["clipped_fraction"] == 0 and 0.3 < clipped["clipped_fraction"] < 0.5


def mean_loss(loss):
    return lambda z, y: loss(rc.margin(z, y)).mean()


@pytest.mark.parametrize(
    ("settings", "classes", "risk", "then"),
    [
        (
            {"clip": "cl", "tau": 2, "global_tau": 0.1},
            3,
            mean_loss(rc.partially_huberize(CE, 2)),
            0.1,
        ),
        (
            {"clip": "l", "tau": 1, "loss": "squared"},
            3,
            mean_loss(rc.huberize(rc.losses.squared(), 1)),
            1e9,
        ),
        (
            {"clip": "per_example", "tau": 1e6, "objective": "ber"},
            3,
            lambda z, y: rc.ber_risk(CE, z, y),
            1e9,
        ),
        (
            {"loss": "nce_agce", "loss_weights": "2:3", "agce_a": 1, "agce_q": 0.5},
            3,
            lambda z, y: rc.baselines.nce_agce(z, y, 2, 3, a=1, q=0.5).mean(),
            1e9,
        ),
        (
            {"loss": "logit_clip", "logit_tau": 0.5, "clip": "global", "tau": 0.1},
            2,
            lambda z, y: rc.baselines.logit_clip(z * np.array([-0.5, 0.5]), y, 0.5).mean(),
            0.1,
        ),
        (
            {"objective": "ber", "loss": "ramp"},
            2,
            lambda z, y: rc.ber_risk(rc.losses.ramp(), z[:, 0], y),
            1e9,
        ),
        (
            {"objective": "auc", "clip": "cl", "tau": 1.5},
            2,
            lambda z, y: rc.auc_risk(rc.partially_huberize(CE, 1.5), z[:, 0], y),
            1e9,
        ),
    ],
)
def test_the_trainer_takes_the_steps_of_plain_optax(
    blobs, final_arrays, tmp_path, settings, classes, risk, then
):
    recipe = {"optimizer": "sgd", "learning_rate": 0.3, "momentum": 0.5, "weight_decay": 0.01}
    recipe |= {"calibrate": False}
    config = Settings.of(
        dataset=blobs(classes), model="linear", noise_rate=0.3, epochs=3, **recipe, **settings
    )
    ready = task.prepare(config)
    train.train(ready, tmp_path)

    params = ready.job.model.init(jax.random.key(0), np.zeros((1, 6)))["params"]["output"]
    raw = ready.train.features(slice(None))
    x, y = (raw - raw.mean(0)) / raw.std(0), ready.train.labels
    stages = (
        optax.clip_by_global_norm(then),
        optax.add_decayed_weights(0.01),
        optax.sgd(0.3, 0.5, True),
    )
    tx = optax.chain(*stages)

    def update(carry, _):
        grads = jax.grad(lambda p: risk(x @ p["kernel"] + p["bias"], y))(carry[0])
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    (expected, _), _ = jax.lax.scan(update, (params, tx.init(params)), length=3)
    assert_allclose(final_arrays(tmp_path)["params.output.kernel"], expected["kernel"], atol=1e-5)


def test_heavy_ball_has_pytorchs_plain_momentum():
    rule = optimizers.Optimizer(optimizers.heavy_ball, momentum=0.9, weight_decay=0.5)
    tx, weight = optax.named_chain(*optimizers.heavy_ball(rule, 0.1)), np.float32(2)
    state = tx.init(weight)
    for gradient in (1.0, 3.0):
        update, state = tx.update(np.float32(gradient), state, weight)
        weight += update
    # The velocity is 1 + 0.5 * 2 = 2, and then 0.9 * 2 + 3 + 0.5 * 1.8 = 5.7.
    assert_allclose(weight, 2 - 0.1 * 2 - 0.1 * 5.7, rtol=1e-6)


def test_whole_decay_epochs_name_the_same_run_however_they_are_written():
    stored = {
        json.dumps(Settings.of(decay_epochs=given).to_json()["decay_epochs"])
        for given in ("60:120", [60.0, 120], (60, 120))
    }
    assert stored == {"[60, 120]"}


def test_the_l1_penalty_pulls_every_weight_by_its_sign(command, blobs, final_arrays, tmp_path):
    flags = {"model": "linear", "optimizer": "sgd", "momentum": 0, "learning_rate": 1e-4}
    command(
        "sweep", dataset=blobs(), loss="anl", l1_penalty="0,2", epochs=1, workdir=tmp_path, **flags
    )
    free, pulled = (final_arrays(tmp_path / n) for n in ("seed=0", "l1_penalty=2,seed=0"))
    kernel = free["params.output.kernel"]
    assert_allclose(kernel - pulled["params.output.kernel"], 2e-4 * np.sign(kernel), atol=1e-6)


def test_every_epoch_has_each_example_once_with_one_label_whatever_the_batch_size(blobs):
    seen = []
    for batch_size in (7, 50):
        ready = task.prepare(
            Settings.of(dataset=blobs(), noise_rate=0.5, batch_size=batch_size, epochs=2)
        )
        for batches, _ in feed.stacks(ready.job, 0):
            pairs = zip(batches.x[batches.mask][:, 0], batches.labels[batches.mask], strict=True)
            seen.append(list(pairs))
    assert len(seen) == 4 and len(set(seen[0])) == 120 and seen[0] != seen[1]
    assert all(sorted(epoch) == sorted(seen[0]) for epoch in seen)


def test_validation_labels_are_noisy_and_selection_never_sees_the_test_set(blobs):
    whole, part = (
        task.prepare(Settings.of(dataset=blobs(), noise_rate=0.5, validation_fraction=f))
        for f in (0, 0.25)
    )
    assert (len(part.train), len(part.validation)) == (90, 30)
    assert_array_equal(part.validation.labels, whole.train.labels[part.validation.rows])
    scores = zip((1, 2, 3), (0.5, 0.6, 0.55), (0.7, 0.75, 0.8), strict=True)
    records = [{"epoch": e, "validation_accuracy": v, "test_accuracy": t} for e, v, t in scores]
    assert loop.best_epoch_metrics(records, "accuracy")["selected_test_accuracy"] == 0.75


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "exponential", "decay_steps": 10}, [1, 0.1, 0.01]),
        ({"schedule": "step", "decay_epochs": "2", "decay_factor": 0.2}, [1, 1, 0.2]),
        ({"schedule": "step", "decay_epochs": "0.9:2.1", "decay_factor": 0.2}, [1, 0.2, 0.2]),
        ({"schedule": "cosine"}, [1, 0.75, 0.25]),
        ({"warmup_steps": 20}, [0.05, 0.55, 1]),
    ],
)
def test_schedules(blobs, settings, expected):
    ready = task.prepare(
        Settings.of(dataset=blobs(), batch_size=12, epochs=3, learning_rate=1, **settings)
    )
    assert_allclose(
        ready.job.schedule.learning_rates(np.array([0, 10, 20]), ready.job.plan),
        expected,
        rtol=1e-6,
    )


@pytest.mark.parametrize(
    ("name", "shape", "classes", "expected"),
    [
        ("mnist", (28, 28, 1), 10, ("lenet", "adam", 1e-3, 1e-3, 32, 20, None)),
        ("cifar10", (32, 32, 3), 10, ("resnet50", "sgd", 0.1, 5e-4, 64, 400, (160, 300, 360))),
        (
            "cifar100",
            (32, 32, 3),
            100,
            ("resnet50", "sgd", 0.1, 5e-4, 128, 200, (60, 120, 160)),
        ),
    ],
)
def test_defaults_are_the_published_recipes(name, shape, classes, expected):
    dataset = Dataset(Split.whole(np.zeros((2, *shape)), np.arange(2)), None, ("c",) * classes)
    dataset, target = pipeline.featurise(dataset), Classes(classes)
    c = defaults.resolve(Settings.of(dataset=name, clip="cl"), dataset, target)
    found = (
        c.model,
        c.optimizer,
        c.learning_rate,
        c.weight_decay,
        c.batch_size,
        c.epochs,
        c.values["decay_epochs"],
    )
    assert found == expected and c.tau == "auto"
    assert defaults.resolve(Settings.of(**c.values), dataset, target).values == c.values


@pytest.mark.slow
def test_a_sweep_over_numbers_traces_the_step_once(command, blobs, tmp_path, monkeypatch):
    devices.PROGRAMS.drop()
    traces, real = [], step.train_step
    monkeypatch.setattr(step, "train_step", lambda *args: traces.append(1) or real(*args))
    values = {"tau": "2,3", "noise_rate": "0,0.3", "learning_rate": "0.1,0.2", "seed": "0,1"}
    command("sweep", dataset=blobs(), hidden=11, clip="cl", epochs=2, workdir=tmp_path, **values)
    assert (len(traces), len(list(tmp_path.glob("*/result.json")))) == (1, 16)


@pytest.mark.slow
def test_bfloat16_lenet_learns_with_float32_parameters(command, blobs, final_arrays, tmp_path):
    flags = {"dtype": "bfloat16", "learning_rate": 0.01, "epochs": 6, "validation_fraction": 0.2}
    command("train", dataset=blobs(2, (16, 16, 1)), workdir=tmp_path, **flags)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (
        min(result[k] for k in ("test_auc", "test_balanced_accuracy", "selected_test_accuracy"))
        > 0.9
    )
    assert final_arrays(tmp_path)["params.conv0.kernel"].dtype == np.float32


def test_a_loss_that_is_not_finite_stops_the_run(command, blobs, tmp_path):
    flags = {"model": "linear", "loss": "squared", "optimizer": "sgd", "learning_rate": 1e12}
    with pytest.raises(DivergenceError, match=r"not finite.*--learning_rate"):
        command("train", dataset=blobs(), workdir=tmp_path, eval_every=99, **flags)
    assert not (tmp_path / "result.json").exists()
    assert all(math.isfinite(record["train_loss"]) for record in history(tmp_path))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--clip=CL", "--clip=CL.*Did you mean cl"),
        ("--tau=0", "--tau=0.*above 0"),
        ("--clip=global --tau=auto", "auto is for --clip=cl"),
        ("--clip=cl --loss=sce", "loss of the logits"),
        ("--loss=sce --loss_weights=1", "two numbers"),
        ("--noise=pairs", "no such file. Did you mean pair"),
        ("--noise_rate=0.1 --noisy_labels=y.csv", "two sources of noise"),
        ("--clean_label=truth", "one set of labels.*--noisy_labels"),
        ("--ema=1", "--ema"),
        ("--noise_rate=nan", "--noise_rate"),
        ("--epochs=1.5", "--epochs"),
        ("--seed=0,1", "sweep"),
        ("--nois_rate=0.1", "nois_rate.*noise_rate"),
        ("--flagfile=absent.flags", "absent.flags"),
        ("stray", "stray"),
        ("--dataset=minst", "Did you mean mnist"),
        ("--objective=auc", "two classes.*--positive.*ber"),
        ("--pi=0.4 --pi_prime=0.6", "swap"),
        ("--pi=0.6", "go together"),
        ("--pi=0.6 --pi_prime=0.4", "two classes"),
        ("--clip=cl --loss=hinge", "no link.*--clip=l"),
        ("--clip=per_example --model=resnet18", "BatchNorm"),
        ("--clip=per_example --objective=auc --positive=even", "pairs"),
        ("--model=lenet", "at least 12 pixels"),
        ("--train_size=5000", "1,438 training examples"),
        ("--num_processes=2", "go together"),
    ],
)
def test_a_bad_flag_is_named_before_anything_is_written(command, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        command("train", *flags.split(), workdir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
