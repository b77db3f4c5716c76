"""Tunes the top block of distilgpt2 on AG News, with cross-entropy and with the automatic tau.

The targets are right, or a fifth are replaced: by any token of the vocabulary, or by tokens from
elsewhere in the text. Perplexity is on clean test text. It needs the `pretrained` extra.
"""

import dataclasses
import functools
import pathlib
from collections.abc import Iterator
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import safetensors.numpy
from huggingface_hub import hf_hub_download
from scripting import Experiment, ScriptFlags
from tokenizers import Tokenizer

import robust_clip as rc
from robust_clip._src.fields import Flag, Text
from robust_clip._src.randomness import stream
from robust_clip.cli import runtime

MODEL, BLOCKS, HEADS, VOCABULARY = "distilbert/distilgpt2", 6, 12, 50_257
LENGTH, BATCH, REPLACED = 64, 4, 0.2
Weights = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(ScriptFlags):
    data_dir: Annotated[Text, Flag("Holds text/agnews_train.csv and _test.csv.")] = "data"


def part(weights: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}


def norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


@jax.jit
def block(weights: Weights, x: jax.Array) -> jax.Array:
    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    heads = dense("attn.c_attn", norm(weights, "ln_1", x)).reshape(*x.shape[:2], 3, HEADS, -1)
    attended = jax.nn.dot_product_attention(*jnp.moveaxis(heads, 2, 0), is_causal=True)
    x += dense("attn.c_proj", attended.reshape(x.shape))
    return x + dense("mlp.c_proj", jax.nn.gelu(dense("mlp.c_fc", norm(weights, "ln_2", x))))


def below_the_top(weights: Weights, tokens: np.ndarray) -> jax.Array:
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: tokens.shape[-1]]
    for index in range(BLOCKS - 1):
        x = block(part(weights, f"h.{index}."), x)
    return x


def logits(top: Weights, embeddings: jax.Array, x: jax.Array) -> jax.Array:
    return norm(top, "ln_f", block(top, x)) @ embeddings.T


@jax.jit
def log_loss(top: Weights, embeddings: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits(top, embeddings, x), y).mean()


ADAM = optax.adam(3e-4)
AUTO = optax.chain(rc.auto_cl_clip(VOCABULARY), ADAM)
# Each has its optimiser, and says whether the clip is told the labels.
METHODS = {
    "CE": (optax.chain(rc.l_clip(jnp.inf), ADAM), False),
    "auto, one tau": (AUTO, False),
    "auto, by class": (AUTO, True),
}
State = tuple[Weights, Any]


@functools.partial(jax.jit, static_argnums=0)
def step(method: str, state: State, embeddings: jax.Array, x: jax.Array, y: jax.Array) -> State:
    def margins(top: Weights) -> tuple[jax.Array, jax.Array]:
        z = logits(top, embeddings, x)
        return rc.margin(z, y), z

    (optimizer, by_class), ce = METHODS[method], rc.losses.cross_entropy()
    grad_fn = rc.value_and_factored_grad(margins, ce, labels=y if by_class else None, has_aux=True)
    (_, z), grads = grad_fn(state[0])
    updates, following = optimizer.update(grads, state[1], logits=z)
    return optax.apply_updates(state[0], updates), following


def batches(path: pathlib.Path, count: int) -> np.ndarray:
    """[count, BATCH, LENGTH + 1] tokens of running text."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    news = pd.read_csv(path).text.sample(frac=1, random_state=0)[: 20 * count]
    tokens = tokenizer.encode("<|endoftext|>".join(news)).ids
    return np.array(tokens[: count * BATCH * (LENGTH + 1)]).reshape(count, BATCH, -1)


def targets(right: np.ndarray) -> dict[str, np.ndarray]:
    random = stream(0, "targets")
    is_replaced = random.rand(*right.shape) < REPLACED
    return {
        "clean": right,
        "any token": np.where(is_replaced, random.randint(VOCABULARY, size=right.shape), right),
        "from the text": np.where(is_replaced, random.choice(right.ravel(), right.shape), right),
    }


def load() -> tuple[Weights, Weights]:
    """All the weights, and those of the top block with the final norm."""
    stored = safetensors.numpy.load_file(hf_hub_download(MODEL, "model.safetensors"))
    weights = part(jax.tree.map(jnp.asarray, stored), "transformer.")
    top = part(weights, f"h.{BLOCKS - 1}.") | {k: w for k, w in weights.items() if "ln_f" in k}
    top.pop("attn.bias", None)  # The causal mask, which is no parameter.
    return weights, top


def measure(folder: pathlib.Path, steps: int, tests: int) -> Iterator[dict[str, object]]:
    weights, top = load()
    embeddings = weights["wte.weight"]
    train = batches(folder / "text/agnews_train.csv", steps)
    test = batches(folder / "text/agnews_test.csv", tests)
    train_x, test_x = ([below_the_top(weights, b[:, :-1]) for b in s] for s in (train, test))

    tested = list(zip(test_x, test[..., 1:], strict=True))

    def row(noise: str, method: str, top: Weights) -> dict[str, object]:
        loss = np.mean([log_loss(top, embeddings, x, y) for x, y in tested])
        return {"targets": noise, "method": method, "perplexity": round(float(np.exp(loss)), 1)}

    yield row("clean", "not tuned", top)
    for method, (optimizer, _) in METHODS.items():
        for noise, given in targets(train[..., 1:]).items():
            state = top, optimizer.init(top)
            for x, y in zip(train_x, given, strict=True):
                state = step(method, state, embeddings, x, y)
            yield row(noise, method, state[0])


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, Flags, arguments)
    rows, sizes = [], (1, 1) if experiment.quick else (100, 20)
    for row in measure(pathlib.Path(experiment.flags.data_dir), *sizes):
        rows.append(row)
        experiment.save_table("language_model", rows)


if __name__ == "__main__":
    runtime.run(main)
