import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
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
    logits, pulls = 3.0 * np.eye(4)[np.where(right, LABELS, (LABELS + 1) % 4)], []
    for count in range(STEPS):
        grads, state = step(logits, state, count)
        pulls.append(bool(grads[probe].any()))
    assert probe.mean() == 0.05 and METHOD.metrics(state)["firmness"] == firmness
    assert_allclose(METHOD.metrics(state)["memorization_gap"], 0.6 - on_probe, atol=1e-3)
    # The probe returns at 60% of the run, or as soon as there is no more to learn from it.
    assert pulls.index(True) == (3 if firmness else 12)
    # A network that memorises is pushed towards its own prediction where it rejects the label.
    towards_own = grads[np.arange(SIZE), (LABELS + 1) % 4][~right] < 0
    assert towards_own.all() if firmness else not towards_own.any()


@pytest.mark.slow
def test_it_resists_noise_and_ranks_the_wrong_labels():
    flags = {"dataset": "digits", "noise_rate": 0.6, "epochs": 60, "eval_every": 60}
    plain, run = (rc.train(method=method, **flags) for method in ("supervised", "adaptive"))
    assert run.result["test_accuracy"] > plain.result["test_accuracy"] + 0.25
    table = run.suspects
    assert table.score.is_monotonic_decreasing and len(table) == 1438
    assert average_precision_score(table.given_label != table.clean_label, table.score) > 0.97
    assert np.mean(table.suggested_label == table.clean_label) > 0.85
    assert abs(run.result["estimated_noise_rate"] - run.result["realized_noise_rate"]) < 0.1
    assert abs(run.history[-1]["rejected_fraction"] - run.result["realized_noise_rate"]) < 0.1
