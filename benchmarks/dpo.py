"""DPO on distilgpt2 with flipped pairs, in a plain JAX loop in which one loss line is swapped.

The policy is the frozen model with a low-rank adapter on the logits of its commonest tokens. So
the frozen model reads each text once, and the log-ratios are still exact, over the whole
vocabulary. The pairs are those of `arguments`. It needs the `pretrained` extra.
"""

import dataclasses
import functools
import pathlib
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import language_model
import numpy as np
import optax
import pandas as pd
from huggingface_hub import hf_hub_download
from resuming import kept_arrays, kept_json
from scripting import Experiment, ScriptFlags
from tokenizers import Tokenizer

import robust_clip as rc
from robust_clip._src.fields import Flag, Text
from robust_clip._src.randomness import stream
from robust_clip.cli import runtime
from robust_clip.reports.summary import mean_and_error

BETA, RANK, COMMON_TOKENS, EPOCHS = 0.1, 8, 1024, 10
FLIPS = (0.0, 0.3)
LEARNING_RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
FLIP_RATES = (0.02, 0.1, 0.2, 0.3, 0.4, 0.48)
# Held-out pairs of the texts that are trained on, and pairs from other debates.
TESTS = ("new_pairs", "new_debates")
# Texts are padded to a multiple of this, so that the frozen model is compiled a few times only.
_PADDED_TO = 16
Adapter = dict[str, jax.Array]
Row = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(ScriptFlags):
    data_dir: Annotated[Text, Flag("Holds targets/arguments_{train,test}.jsonl.gz.")] = "data"


class Batch(NamedTuple):
    """All the pairs of one prompt, and the tokens of its distinct texts, end to end."""

    states: jax.Array  # The frozen model's last states, [tokens, width].
    reference: jax.Array  # Its probabilities of each common token, and last of all the others.
    columns: jax.Array  # Each token's column of `reference`.
    texts: jax.Array  # Each token's text, or -1 for padding.
    pairs: jax.Array  # [pairs, 2]: the chosen text and the rejected one, or -1 for padding.


@jax.jit
def margins(adapter: Adapter, batch: Batch) -> jax.Array:
    """beta times the chosen text's log-ratio of policy to reference, less the rejected one's."""
    shifts = jnp.pad(batch.states @ adapter["down"] @ adapter["up"], ((0, 0), (0, 1)))
    own = jnp.take_along_axis(shifts, batch.columns[:, None], 1)[:, 0]
    of_tokens = own - jax.nn.logsumexp(shifts, 1, b=batch.reference)
    log_ratios = jax.ops.segment_sum(of_tokens, batch.texts, len(batch.texts))
    return BETA * (log_ratios[batch.pairs[:, 0]] - log_ratios[batch.pairs[:, 1]])


AUTO = rc.auto_sigmoid_cross_entropy()
LOSSES: dict[str, Callable[[float], Callable[[jax.Array], jax.Array]]] = {
    "DPO": lambda _: rc.losses.cross_entropy(),
    "sigmoid": lambda _: rc.losses.sigmoid(),
    "cDPO": rc.losses.cdpo,
    "rDPO": rc.losses.rdpo,
}


@functools.partial(jax.jit, static_argnums=0)
def step(method: str, flip_rate: float, learning_rate: float, state: Any, batch: Batch) -> Any:
    (adapter, moments, clip), real = state, batch.pairs[:, 0] >= 0

    def loss_fn(adapter: Adapter) -> tuple[jax.Array, Any]:
        m = margins(adapter, batch)
        if method == "auto":
            losses, following = AUTO.apply(m, jnp.ones_like(m), clip, weights=real)
        else:
            losses, following = LOSSES[method](flip_rate)(m), clip
        return losses.mean(where=real), following

    grads, clip = jax.grad(loss_fn, has_aux=True)(adapter)
    updates, moments = optax.adam(learning_rate).update(grads, moments)
    return optax.apply_updates(adapter, updates), moments, clip


def texts_of(pairs: pd.DataFrame) -> list[str]:
    return sorted({*pairs.chosen, *pairs.rejected})


class Frozen:
    """The reference model. The tokens that are commonest in `texts` are those the policy moves."""

    def __init__(self, texts: list[str]) -> None:
        path = hf_hub_download(language_model.MODEL, "tokenizer.json")
        self.tokenizer = Tokenizer.from_file(path)
        self.weights, self.top = language_model.load()
        ids = np.concatenate([self.tokenizer.encode(text).ids for text in texts])
        counts = np.bincount(ids, minlength=language_model.VOCABULARY)
        self.common = np.argsort(-counts, kind="stable")[:COMMON_TOKENS]
        self.column = np.full(len(counts), COMMON_TOKENS)
        self.column[self.common] = np.arange(COMMON_TOKENS)

    def read(self, prompt: str, texts: list[str]) -> dict[str, np.ndarray]:
        start, parts = self.tokenizer.encode(prompt + "\n").ids, []
        for number, text in enumerate(texts):
            ids = self.tokenizer.encode(text).ids
            tokens = np.pad(start + ids, (0, -len(start + ids) % _PADDED_TO))
            x = language_model.below_the_top(self.weights, tokens[None])
            found = _top(self.top, self.weights["wte.weight"], self.common, x)
            states, reference = (np.asarray(a)[len(start) - 1 :][: len(ids)] for a in found)
            parts.append((states, reference, self.column[ids], np.full(len(ids), number)))
        return dict(zip(Batch._fields, map(np.concatenate, zip(*parts, strict=True)), strict=False))


@jax.jit
def _top(top: Adapter, embeddings: jax.Array, common: jax.Array, x: jax.Array) -> Any:
    states = language_model.norm(top, "ln_f", language_model.block(top, x))[0]
    p = jax.nn.softmax(states @ embeddings.T)
    return states, jnp.column_stack([p[:, common], p.at[:, common].set(0).sum(1)])


def batches_of(splits: dict[str, pd.DataFrame], experiment: Experiment) -> dict[str, list[Batch]]:
    frozen, texts, read = Frozen(texts_of(splits["train"])), {}, {}
    for number, (prompt, pairs) in enumerate(pd.concat(splits).groupby("prompt")):
        texts[prompt], path = texts_of(pairs), experiment.workdir / "dpo" / f"{number}.npz"
        read[prompt] = kept_arrays(path, functools.partial(frozen.read, str(prompt), texts[prompt]))
    # A few of GPT-2's features are far larger than the rest. `down` could absorb this scale.
    squares = [
        np.mean(read[prompt]["states"] ** 2, 0) for prompt in splits["train"].prompt.unique()
    ]
    scale, longest = np.sqrt(np.mean(squares, 0)), max(len(a["texts"]) for a in read.values())
    tokens = {
        prompt: {
            "states": padded(a["states"] / scale, longest, 0),
            "reference": padded(a["reference"], longest, 1),
            "columns": padded(a["columns"], longest, 0),
            "texts": padded(a["texts"], longest, -1),
        }
        for prompt, a in read.items()
    }
    found: dict[str, list[Batch]] = {split: [] for split in splits}
    for split, frame in splits.items():
        for prompt, pairs in frame.groupby("prompt"):
            numbers = pairs[["chosen", "rejected"]].map(texts[prompt].index).to_numpy()
            most = frame.prompt.value_counts().max()
            found[split].append(Batch(**tokens[prompt], pairs=padded(numbers, most, -1)))
    return found


def padded(x: np.ndarray, length: int, filling: int) -> jax.Array:
    widths = [(0, length - len(x))] + [(0, 0)] * (x.ndim - 1)
    return jnp.asarray(np.pad(x, widths, constant_values=filling))


def accuracy(adapter: Adapter, batches: list[Batch]) -> float:
    m = [np.asarray(margins(adapter, b))[np.asarray(b.pairs)[:, 0] >= 0] for b in batches]
    return percent_right(np.concatenate(m))


def percent_right(differences: np.ndarray) -> float:
    """A tie counts as half."""
    return 50 * float(np.mean(np.sign(differences) + 1))


class Run(NamedTuple):
    method: str
    flips: float
    learning_rate: float
    flip_rate: float
    seed: int


def train(run: Run, data: dict[str, list[Batch]], epochs: int) -> dict[str, float]:
    random = stream(run.seed, "dpo")

    def flipped(batch: Batch) -> Batch:
        swap = random.rand(len(batch.pairs), 1) < run.flips
        return batch._replace(pairs=jnp.where(swap, batch.pairs[:, ::-1], batch.pairs))

    batches, validation = ([flipped(b) for b in data[split]] for split in ("train", "validation"))
    width = batches[0].states.shape[1]
    down = jnp.asarray(random.randn(width, RANK) / np.sqrt(width))
    adapter = {"down": down, "up": jnp.zeros((RANK, COMMON_TOKENS))}
    state = adapter, optax.adam(run.learning_rate).init(adapter), AUTO.init()
    for _ in range(epochs):
        for index in random.permutation(len(batches)):
            state = step(run.method, run.flip_rate, run.learning_rate, state, batches[index])
    scored = {"validation": validation} | {split: data[split] for split in TESTS}
    return {split: accuracy(state[0], pairs) for split, pairs in scored.items()}


def read_splits(folder: pathlib.Path) -> dict[str, pd.DataFrame]:
    """A fifth of the training pairs validate, as given. Another fifth test, in the true order."""
    given, test = (
        pd.read_json(folder / f"targets/arguments_{split}.jsonl.gz", lines=True)
        for split in ("train", "test")
    )
    fifth = stream(0, "pairs").permutation(len(given)) % 5
    new = given[(fifth == 0) & given.flipped.notna()]
    swapped = new[new.flipped == 1].rename(columns={"chosen": "rejected", "rejected": "chosen"})
    return {
        "train": given[fifth > 1],
        "validation": given[fifth == 1],
        "new_pairs": pd.concat([new[new.flipped == 0], swapped]),
        "new_debates": test,
    }


def measure(experiment: Experiment[Flags]) -> Iterator[Row]:
    splits = read_splits(pathlib.Path(experiment.flags.data_dir))
    if experiment.quick:
        splits = {name: frame[:2] for name, frame in splits.items()}
    data, (seeds, epochs) = (
        batches_of(splits, experiment),
        (1, 1) if experiment.quick else (3, EPOCHS),
    )

    def row(method: str, flips: float, learning_rate: float, flip_rate: float = 0.0) -> Row:
        runs = [Run(method, flips, learning_rate, flip_rate, seed) for seed in range(seeds)]
        scores = [
            kept_json(
                experiment.workdir / "dpo" / f"{'_'.join(map(str, run))}.json",
                functools.partial(train, run, data, epochs),
            )
            for run in runs
        ]
        found: Row = dict(zip(Run._fields[:-1], runs[0], strict=False))
        for split in scores[0]:
            found[split], found[f"{split}_stderr"] = mean_and_error([s[split] for s in scores])
        return found

    for flips in FLIPS:
        plain = [row("DPO", flips, rate) for rate in LEARNING_RATES]
        yield from plain
        # Only the loss line is swapped, so every loss gets the rate that suits plain DPO.
        rate = max(plain, key=lambda found: found["validation"])["learning_rate"]
        yield from (row(method, flips, rate) for method in ("auto", "sigmoid"))
        yield from (row(method, flips, rate, e) for method in ("cDPO", "rDPO") for e in FLIP_RATES)
    longer: Row = dict.fromkeys(plain[0]) | {"method": "the longer wins"}
    for split in TESTS:
        longer[split] = percent_right(
            splits[split].chosen.str.len() - splits[split].rejected.str.len()
        )
    yield longer


def main(arguments: list[str]) -> None:
    experiment = Experiment(__file__, __doc__, Flags, arguments)
    experiment.save_table("dpo", list(measure(experiment)))


if __name__ == "__main__":
    runtime.run(main)
