"""AdamW, soft labels, long tails, the ceiling and each example's history."""

import gc

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import robust_clip as rc
from robust_clip.experiment import task
from robust_clip.experiment.settings import Settings
from robust_clip.training import devices, feed

FLAGS = {"model": "linear", "learning_rate": 0.1, "epochs": 3, "noise_rate": 0.3}
SGD = {"optimizer": "sgd", "momentum": 0}


def smoothed(labels):
    return optax.smooth_labels(jax.nn.one_hot(labels, 3), 0.2)


def expected_phuber(z, y):
    return sum(smoothed(y)[:, k] * rc.phuber_cross_entropy(z, 0 * y + k, 2.0) for k in range(3))


@pytest.mark.parametrize(
    ("flags", "tx", "loss"),
    [
        (
            {"optimizer": "adamw", "weight_decay": 0.5, "label_smoothing": 0.2},
            optax.adamw(0.1, weight_decay=0.5),
            lambda z, y: optax.softmax_cross_entropy(z, smoothed(y)),
        ),
        (SGD | {"label_smoothing": 0.2, "clip": "cl", "tau": 2}, optax.sgd(0.1), expected_phuber),
        (SGD | {"mixup": 1, "loss": "sce"}, optax.sgd(0.1), rc.baselines.sce),
    ],
)
@pytest.mark.slow
def test_the_steps_are_those_of_plain_optax(blobs, flags, tx, loss):
    flags = FLAGS | flags | {"dataset": blobs(), "calibrate": False}
    job = task.prepare(Settings.of(**flags)).job
    params = job.model.init(jax.random.key(0), np.zeros((1, 6)))["params"]["output"]
    state = tx.init(params)
    for batch, _ in feed.stacks(job, 0):
        x, y, share = batch.x[0, 0], batch.labels[0, 0], 0
        if batch.partner:
            share = batch.partner.share[0, 0]
            assert 0 < share <= 0.5
        mixed = (1 - share) * x + share * np.roll(x, -1, 0)

        def risk(p, mixed=mixed, y=y, share=share):
            z = mixed @ p["kernel"] + p["bias"]
            return ((1 - share) * loss(z, y) + share * loss(z, np.roll(y, -1))).mean()

        updates, state = tx.update(jax.grad(risk)(params), state, params)
        params = optax.apply_updates(params, updates)
    assert_allclose(
        rc.train(**flags).variables["params"]["output"]["kernel"], params["kernel"], atol=1e-5
    )


@pytest.mark.parametrize(("clip", "tau"), [("cl", 3), ("per_example", 2), ("none", None)])
@pytest.mark.slow
def test_each_examples_history_is_its_margin_and_whether_it_was_clipped(blobs, clip, tau):
    flags = FLAGS | {"dataset": blobs(), "learning_rate": 1e-9, "batch_size": 50}
    run = rc.train(clip=clip, tau=tau, example_history=True, **flags)
    with np.load(blobs()) as arrays:
        x, table = arrays["x_train"], run.examples
        assert_array_equal(table.clean_label, arrays["y_train"])
    p, y = special.softmax(run.predict_logits(x), axis=1), np.eye(3)[table.given_label]
    own = (p * y).sum(1)
    assert_allclose(table.mean_margin, special.logit(own), atol=1e-4)
    inputs = np.sqrt(np.square((x - x.mean(0)) / x.std(0)).sum(1) + 1)
    sizes = {"cl": 1 / own, "per_example": np.linalg.norm(p - y, axis=1) * inputs}
    held_out = task.prepare(Settings.of(clip=clip, tau=tau, **flags)).job.setup.held_out
    learnt = ~np.isin(np.arange(len(x)), held_out)
    assert learnt.sum() == (114 if tau else 120)
    assert_array_equal(table.clipped_fraction, learnt & (sizes[clip] > tau) if tau else 0)


def test_a_long_tail_falls_geometrically_and_leaves_the_test_set(blobs):
    ready = task.prepare(Settings.of(dataset=blobs(size=300), imbalance=25))
    assert np.bincount(ready.train.labels).tolist() == [100, 20, 4] and len(ready.test) == 45


def test_the_ceiling_masks_exactly_the_wrong_labels(blobs):
    ready = task.prepare(Settings.of(dataset=blobs(), noise_rate=0.5, intact_only=True, epochs=1))
    ((batch, _),) = feed.stacks(ready.job, 0)
    assert sorted(batch.rows[batch.mask]) == np.flatnonzero(~ready.corrupted).tolist()


@pytest.mark.slow
def test_old_programs_are_freed_so_that_a_long_sweep_can_go_on_compiling():
    run = devices.on_each(lambda x: x.sum(), programs=devices.CompiledPrograms(most=2))
    client = jax.devices()[0].client
    counts = []
    for size in range(1, 9):
        assert run(np.ones((jax.local_device_count(), size)))[0] == size
        gc.collect()
        counts.append(len(client.live_executables()))
    assert counts[-1] <= min(counts) + 1
