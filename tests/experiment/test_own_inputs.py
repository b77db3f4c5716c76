"""The user's own inputs and optimiser: --scale=none, dicts, optax, --freeze and --init_from."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.flax
from numpy.testing import assert_allclose, assert_array_equal

import robust_clip as rc
from robust_clip._src.errors import InputError

QUICK = {"epochs": 2, "batch_size": 50, "quiet": True}


class Tokens(nn.Module):
    outputs: int
    cast: bool = False

    @nn.compact
    def __call__(self, x, train):
        ids = x["text"]["ids"] if isinstance(x, dict) else x
        words = nn.Embed(40, 8)(ids.astype(int) if self.cast else ids).mean(1)
        return nn.Dense(self.outputs)(words * x["gain"][:, None] if isinstance(x, dict) else words)


def tokens(rows=200):
    """Each of four classes draws its ids from its own ten."""
    y = np.arange(rows) % 4
    return 10 * y[:, None] + np.random.RandomState(0).randint(10, size=(rows, 6)), y


@pytest.mark.parametrize("as_dict", [False, True])
def test_an_embedding_learns_from_token_ids_and_predicts_after_loading(tmp_path, as_dict):
    x, y = tokens()
    flags = {"scale": "none"}
    if as_dict:
        x, flags = {"text": {"ids": x}, "gain": np.ones(len(y))}, {}
    run = rc.train((x, y), model=Tokens, learning_rate=0.1, workdir=tmp_path, **flags, **QUICK)
    assert run.result["test_accuracy"] == 1 and run.result["warnings"] == []
    loaded = rc.load(tmp_path, model=Tokens)
    assert_array_equal(loaded.predict(x), y)
    with pytest.raises(InputError, match="holds real numbers, but the training data held"):
        loaded.predict(np.zeros((3, 6)))


@pytest.mark.parametrize(
    "x",
    [
        np.arange(20, dtype=np.int16),
        np.arange(480, dtype=np.uint8).reshape(20, 3, 2, 4)[..., :2],
        np.arange(240, dtype=np.float32).reshape(20, 3, 4),
    ],
)
def test_arrays_reach_the_model_untouched(x):
    class Reader(nn.Module):
        outputs: int

        @nn.compact
        def __call__(self, given, train):
            assert (given.dtype, given.shape[1:]) == (x.dtype, x.shape[1:])
            last = given.reshape(len(given), -1)[:, -1:].astype(float) / 100
            return last + 0 * nn.Dense(1)(last)

    run = rc.train((x, np.arange(20) % 2), model=Reader, scale="none", **QUICK)
    p = run.predict_proba(x)
    assert_allclose(np.log(p[:, 1] / p[:, 0]), x.reshape(20, -1)[:, -1] / 100, atol=1e-5)


def test_ids_are_standardised_only_if_that_is_asked_for():
    for model in (Tokens, Tokens(4, cast=True)):
        with pytest.raises(InputError, match="--scale=none"):
            rc.train(tokens(), model=model, **QUICK)
    assert rc.train(tokens(), model=Tokens(4, cast=True), scale="standard", **QUICK).history


@pytest.mark.parametrize(
    ("x", "flags", "message"),
    [
        ({"a": np.zeros(8), "b": np.zeros(7)}, {}, "a has 8, b has 7"),
        ({"a": np.array(list("abcdefgh"))}, {}, "a of x_train must be an array of numbers"),
        ({"a": np.zeros(8)}, {"model": "mlp"}, "only a --model of your own"),
        (np.full((8, 2), 2**40), {}, "beyond 32 bits"),
        (np.full((8, 2), np.nan), {"model": "mlp"}, "fills none in"),
        (np.zeros((8, 2)), {"model": "mlp", "freeze": "hiden0"}, "Did you mean hidden0"),
        (np.zeros((8, 2)), {"model": "linear", "freeze": "output"}, "nothing to train"),
        (np.zeros((8, 2)), {"model": "linear", "optimizer": rc.cl_clip(2)}, "follows the --clip"),
    ],
)
def test_a_mistake_gets_one_message(x, flags, message):
    with pytest.raises(InputError, match=message):
        rc.train((x, np.arange(8) % 2), **{"model": Tokens, "scale": "none"} | flags | QUICK)


@pytest.mark.slow
def test_an_optax_transformation_or_alias_takes_the_same_steps_as_ours(blobs, caplog, tmp_path):
    flags = {"dataset": blobs(), "model": "linear", "clip": "cl", "tau": 3} | QUICK
    expected = rc.train(**flags, optimizer="adam", learning_rate=0.02).variables
    named = rc.train(**flags, optimizer="optax:adam", learning_rate=0.02)
    whole = rc.train(**flags, optimizer=optax.adam(0.02), workdir=tmp_path)
    for run in (named, whole, rc.load(tmp_path)):
        jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), run.variables, expected)
    assert whole.config["learning_rate"] is None and "learning_rate" not in whole.history[0]
    rc.train(**flags, optimizer=optax.adam(0.02), workdir=tmp_path)
    assert "has changed" not in caplog.text
    rc.train(**flags, optimizer=optax.adam(0.03), workdir=tmp_path)
    assert "the code of --optimizer has changed" in caplog.text


@pytest.mark.parametrize(
    "method", ["supervised", pytest.param("coteaching", marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_frozen_parameters_stay_as_a_safetensors_file_gave_them(
    blobs, final_arrays, tmp_path, method
):
    shapes = {"hidden0.kernel": (6, 4), "hidden0.bias": (4,), "output.kernel": (4, 3)}
    random = np.random.RandomState(0)
    saved = {name: jnp.asarray(random.randn(*shape), "bfloat16") for name, shape in shapes.items()}
    safetensors.flax.save_file(saved | {"output.bais": jnp.zeros(3)}, tmp_path / "w.safetensors")
    flags = {"optimizer": "adamw", "weight_decay": 0.5, "l1_penalty": 0.1, "ema": 0.9, "hidden": 4}
    flags |= {"init_from": tmp_path / "w.safetensors", "workdir": tmp_path / "run"}
    run = rc.train(blobs(), method=method, freeze="hidden0", **flags, **QUICK)
    assert "output.bias; they start afresh" in run.result["warnings"][0]
    assert "no place for params.output.bais" in run.result["warnings"][0]
    arrays = final_arrays(tmp_path / "run")
    for member in ("0.", "1.") if method == "coteaching" else ("",):
        for prefix in ("params.", "ema.params."):
            for name, array in saved.items():
                same = np.array_equal(arrays[prefix + member + name], array.astype(float))
                assert same == name.startswith("hidden0"), name


def test_an_embedding_alone_is_loaded_and_the_rest_is_named():
    table = np.random.RandomState(0).randn(40, 8).astype(np.float32)
    start = {"Embed_0": {"embedding": table}}
    run = rc.train(tokens(), model=Tokens, scale="none", init_from=start, freeze="Embed_0", **QUICK)
    assert_array_equal(run.variables["params"]["Embed_0"]["embedding"], table)
    assert "fits params.Dense_0.bias, params.Dense_0.kernel" in run.result["warnings"][0]


class Score(nn.Module):
    flat: bool

    @nn.compact
    def __call__(self, x, train):
        scores = nn.Dense(1)(x)
        return scores[:, 0] if self.flat else scores


@pytest.mark.parametrize("flags", [{"clip": "cl"}, {"method": "coteaching"}], ids=str)
def test_two_classes_may_have_one_score_with_or_without_its_axis(flags):
    x = np.random.RandomState(0).randn(100, 3)
    runs = [rc.train((x, x[:, 0] > 0), model=Score(flat), **flags, **QUICK) for flat in (1, 0)]
    assert_allclose(runs[0].predict_proba(x), runs[1].predict_proba(x), rtol=1e-5)
    with pytest.raises(InputError, match=r"logits of shape \(7, 3\), and gave \(7,\)"):
        rc.train((x, x.argmax(1)), model=Score(True), **QUICK)
