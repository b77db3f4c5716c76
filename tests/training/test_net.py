"""Methods that call the model. The classes here are also run in other processes, by name."""

import json
import pathlib
import signal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import robust_clip as rc
from robust_clip._src.errors import InputError, Stopped
from robust_clip.runs import recorder

cross_entropy = optax.softmax_cross_entropy_with_integer_labels
FLAGS = {"optimizer": "sgd", "learning_rate": 0.05, "epochs": 2, "batch_size": 50, "quiet": True}


class Plain:
    def init(self, setup):
        return ()

    def objective(self, net, batch, state):
        return cross_entropy(net(batch.view("weak")), batch.labels), state


class Everything:
    """Uses each part of the interface, with a call whose rows divide among no devices."""

    def init(self, setup):
        return {"trust": jnp.ones(setup.num_examples), "spread": jnp.zeros(())}

    def objective(self, net, batch, state):
        target = jax.nn.softmax(net.average(batch.view("weak")))
        logits, share = net(batch.view("strong")), jax.random.uniform(batch.key)
        x = batch.view("weak", 1)
        features = net.features(share * x[:5] + (1 - share) * x[::-1][:5])
        losses = state["trust"][batch.rows] * cross_entropy(logits, batch.labels)
        losses += optax.softmax_cross_entropy(logits, target) + 0.01 * jnp.square(features).mean()
        return losses, state | {"spread": state["spread"] + logits.std()}

    def end_epoch(self, predict, epoch, state):
        sureness = special.softmax(predict(), axis=1).max(1)
        return state | {"trust": sureness / epoch + predict(features=True).mean() / 100}

    def metrics(self, state):
        return {"trust": state["trust"].mean(), "spread": state["spread"]}


class Normed(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(5, use_bias=False)(x.reshape(len(x), -1))
        x = nn.tanh(nn.BatchNorm(use_running_average=not train, momentum=0.5)(x))
        return nn.Dense(self.outputs)(nn.Dropout(0.2, deterministic=not train)(x))


@pytest.mark.slow
def test_cross_entropy_on_the_weak_view_is_supervised_training(blobs, final_arrays, tmp_path):
    flags = FLAGS | {"dataset": blobs(3, (6, 6, 3)), "model": Normed, "augment": True}
    theirs = rc.train(**flags, calibrate=True)  # A method of one's own calibrates unasked.
    ours = rc.train(**flags, method=Plain, workdir=tmp_path)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), ours.variables, theirs.variables)
    assert ours.history == [pytest.approx(record, abs=1e-5) for record in theirs.history]
    assert not any(name.startswith("ema") for name in final_arrays(tmp_path))


def test_the_average_starts_at_the_weights_and_end_epoch_sees_every_row_in_order(blobs):
    seen = {}

    class Watching(Plain):
        average_decay = 0.5

        def init(self, setup):
            return jnp.zeros((2, 3, setup.num_examples, setup.num_classes))

        def objective(self, net, batch, state):
            x = batch.view("plain")
            both = jnp.stack([net(x), net.average(x)])
            for which in range(2):
                state = state.at[which, batch.step, batch.rows].set(both[which])
            return cross_entropy(both[0], batch.labels), jax.lax.stop_gradient(state)

        def end_epoch(self, predict, epoch, state):
            seen[epoch] = predict(), predict(features=True), np.asarray(state)
            return state

    flags = FLAGS | {"epochs": 3, "batch_size": 120}
    run = rc.train(blobs(), model="linear", method=Watching, **flags)
    with np.load(blobs()) as arrays:
        x = arrays["x_train"]
    logits, features, (own, averaged) = seen[3]
    assert list(seen) == [1, 2, 3] and "ema_test_accuracy" not in run.result
    assert_allclose(logits, run.predict_logits(x), atol=1e-6)
    assert_allclose(features, (x - x.mean(0)) / x.std(0), atol=1e-5)
    # A linear model's logits average as its weights do. The start counts only before step 1.
    assert_allclose(averaged, [own[0], own[1], (own[1] + 2 * own[2]) / 3], atol=1e-5)


@pytest.mark.slow
def test_two_networks_keep_their_axis_and_the_net_works_inside_grad(blobs):
    shapes = []

    class Adversarial(Plain):
        networks = 2

        def objective(self, net, batch, state):
            x = batch.view("plain")
            x += 0.1 * jax.lax.stop_gradient(jax.grad(lambda x: net(x).std())(x))
            labels = jnp.stack([batch.labels] * 2, 1)
            return cross_entropy(net(x), labels).sum(1), state

        def end_epoch(self, predict, epoch, state):
            shapes.append((predict().shape, predict(features=True).shape))
            return state

    run = rc.train(blobs(2), model=Normed, method=Adversarial, **FLAGS | {"epochs": 4})
    assert shapes[0] == ((120, 2, 2), (120, 2, 5))
    assert run.result["test_accuracy"] > 0.9 and run.history[-1]["train_accuracy"] > 0.9


@pytest.mark.slow
def test_a_run_stopped_at_an_epochs_end_resumes_exactly(blobs, final_arrays, monkeypatch, tmp_path):
    flags = FLAGS | {"dataset": blobs(), "model": Normed, "method": Everything, "epochs": 4}
    whole, save = rc.train(**flags, workdir=tmp_path / "whole"), recorder.Recorder.save
    with monkeypatch.context() as patch, pytest.raises(Stopped, match="step 6"):
        patch.setattr(
            recorder.Recorder, "save", lambda *a: (save(*a), signal.raise_signal(signal.SIGTERM))
        )
        rc.train(**flags, workdir=tmp_path / "parts", checkpoint_seconds=0)
    assert rc.train(**flags, workdir=tmp_path / "parts").history == whole.history
    np.testing.assert_equal(final_arrays(tmp_path / "parts"), final_arrays(tmp_path / "whole"))


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() > 1, reason="The reference needs one device.")
@pytest.mark.parametrize(
    "model",
    [["--model=test_net:Normed", "--batch_size=12"], ["--model=mlp", "--batch_size=13"]],
)
def test_three_devices_give_the_same_run(python, blobs, final_arrays, tmp_path, model):
    flags = [
        *model,
        f"--dataset={blobs(3, (6, 6, 3))}",
        "--method=test_net:Everything",
        "--augment",
    ]
    flags += ["--optimizer=sgd", "--epochs=2", "--hidden=5", "--dropout=0.2", "--example_history"]
    for count in "13":
        python.run(
            *("-m", "robust_clip", "train", *flags, f"--workdir={tmp_path / count}"),
            cwd=pathlib.Path(__file__).parent,
            JAX_NUM_CPU_DEVICES=count,
            JAX_PLATFORMS="cpu",
        )
    one, three = (final_arrays(tmp_path / count) for count in "13")
    assert "ema.params.Dense_0.kernel" in one or "ema.params.output.kernel" in one
    for name, array in one.items():
        assert_allclose(three[name], array, rtol=1e-3, atol=5e-5, err_msg=name)
    results = [json.loads((tmp_path / count / "result.json").read_text()) for count in "13"]
    assert results[0]["trust"] == pytest.approx(results[1]["trust"], rel=1e-4)


def broken(**members):
    return type("Broken", (Plain,), members)


@pytest.mark.parametrize(
    ("method", "flags", "message"),
    [
        (broken(objective=lambda _, net, batch, s: (batch.view("heavy"), s)), {}, "weak, strong"),
        (
            broken(objective=lambda _, net, batch, s: (net(batch.view("weak")).mean(), s)),
            {},
            "Leave out the mean",
        ),
        (broken(apply=lambda _, logits, batch, s: (batch.view("weak"), s)), {}, "not `apply`"),
        (broken(end_epoch=lambda *_: None), {"epochs": 1}, "end_epoch was given .* gave None"),
        (broken(end_epoch=lambda *_: 1 / 0), {}, r"after epoch 1: ZeroDivision.*test_net.py"),
        (Plain, {"clip": "cl"}, "takes --clip=none or --clip=global"),
    ],
)
def test_a_mistake_gets_one_message(blobs, method, flags, message):
    with pytest.raises(InputError, match=message):
        rc.train(blobs(), model="linear", method=method, **FLAGS | flags)


def test_a_method_that_declares_margins_takes_the_slope_clips_unless_it_overrides_them(blobs):
    class Halved(rc.methods.Supervised):
        def apply(self, logits, batch, state):
            return super().apply(logits, batch, state)[0] / 2, state

    flags = FLAGS | {"dataset": blobs(), "model": "linear", "clip": "cl", "tau": 2}
    ours, theirs = rc.train(**flags, method=rc.methods.Supervised()), rc.train(**flags)
    assert_array_equal(*(run.variables["params"]["output"]["kernel"] for run in (ours, theirs)))
    with pytest.raises(InputError, match="takes --clip=none"):
        rc.train(**flags, method=Halved())
