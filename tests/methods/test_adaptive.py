import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special
from sklearn.metrics import average_precision_score

import robust_clip as rc
from robust_clip.methods import Batch, Setup

METHOD, SIZE, STEPS = rc.methods.Adaptive(), 4000, 20
LABELS = np.arange(SIZE) % 4


@jax.jit
def step(logits, state, count):
    def total(z):
        losses, following = METHOD.apply(
            z, Batch(jnp.asarray(LABELS), jnp.arange(SIZE), count), state
        )
        return losses.sum(), following

    return jax.grad(total, has_aux=True)(logits)


@pytest.mark.parametrize(("on_probe", "firmness"), [(0.6, 0), (0.3, 1)])
def test_firmness_follows_the_gap_between_trained_rows_and_the_probe(on_probe, firmness):
    state = METHOD.init(Setup(SIZE, 4, 1, STEPS))
    probe = np.asarray(state.probe)
    rank = np.where(probe, probe.cumsum() / probe.sum(), (~probe).cumsum() / (~probe).sum())
    right = rank <= np.where(probe, on_probe, 0.6)
    # Labels differ as often where the model is surer, so overlap does not explain them.
    sureness = np.where(np.arange(SIZE) % 8 < 4, 3.0, 6.0)[:, None]
    logits, pulls = sureness * np.eye(4)[np.where(right, LABELS, (LABELS + 1) % 4)], []
    for count in range(STEPS):
        grads, state = step(logits, state, count)
        pulls.append(bool(grads[probe].any()))
    assert probe.mean() == 0.05 and METHOD.metrics(state)["firmness"] == firmness
    p = special.softmax(logits, 1)[np.arange(SIZE), LABELS]
    gap = p[~probe].mean() - p[probe].mean()
    assert_allclose(METHOD.metrics(state)["memorization_gap"], gap, atol=1e-3)
    assert pulls.index(True) == 0.6 * STEPS
    # A network that memorises is pushed towards its own prediction where it rejects the label.
    towards_own = grads[np.arange(SIZE), (LABELS + 1) % 4][~right] < 0
    assert towards_own.all() if firmness else not towards_own.any()


def test_rows_that_the_trainer_holds_out_serve_as_the_probe():
    probe = METHOD.init(Setup(100, 4, 1, STEPS, held_out=(3, 50))).probe
    assert np.flatnonzero(probe).tolist() == [3, 50]


@pytest.mark.parametrize("classes", [3, 40])
def test_a_row_recovers_from_an_infinite_logit(classes):
    batch, state = Batch(jnp.array([0, 1]), jnp.arange(2), 0), METHOD.init(Setup(2, classes, 1, 9))
    logits, apply = np.eye(2, classes, dtype=np.float16), jax.jit(METHOD.apply)
    state = apply(np.where([[1], [0]], np.inf, logits).astype(np.float16), batch, state)[1]
    losses, state = apply(logits, batch, state)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((losses, state)))
    assert METHOD.suspects(state, [0, 1])[1].tolist() == [0, 1]


def test_with_many_classes_a_row_keeps_its_label_and_its_favourites_in_a_fixed_size():
    sizes = jax.eval_shape(lambda: METHOD.init(Setup(2_400_000, 1000, 1, 1)))
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(sizes)) < 0.5e9
    state, apply, dense = METHOD.init(Setup(1, 100, 1, 40)), jax.jit(METHOD.apply), np.zeros(100)
    for count, favourite in enumerate([*range(60, 90), 7, 7, 50, 7]):
        logits = 9.0 * np.eye(100)[[favourite]]
        state = apply(logits, Batch(jnp.array([3]), jnp.array([0]), count), state)[1]
        dense += 5 / (count + 5) * (special.softmax(logits[0]) - dense)
    kept = dict(zip(state.believed[0].tolist(), state.beliefs[0].tolist(), strict=True))
    assert len(kept) == 16 and {3, 7, 50, 89} < set(kept)
    assert_allclose(list(kept.values()), dense[list(kept)], atol=2e-4)
    (score,), (suggested,) = METHOD.suspects(state, [3])
    assert score > 0.99 and suggested == 7


@pytest.mark.slow
def test_it_resists_noise_and_ranks_the_wrong_labels():
    flags = {"dataset": "digits", "noise_rate": 0.6, "epochs": 60, "eval_every": 60}
    plain, run = (rc.train(method=method, **flags) for method in ("supervised", "adaptive"))
    assert run.result["test_accuracy"] > plain.result["test_accuracy"] + 0.25
    table = run.suspects
    assert table.score.is_monotonic_decreasing and len(table) == 1438
    assert average_precision_score(table.given_label != table.clean_label, table.score) > 0.97
    assert np.mean(table.suggested_label == table.clean_label) > 0.85
    assert abs(run.result["disputed_fraction"] - run.result["realized_noise_rate"]) < 0.1
    assert abs(run.history[-1]["rejected_fraction"] - run.result["realized_noise_rate"]) < 0.1
