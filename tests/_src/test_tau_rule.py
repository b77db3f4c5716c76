"""The automatic tau, as a clip and as a loss."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

import robust_clip as rc

CE, AUTO = rc.losses.cross_entropy(), rc.auto_cross_entropy(4)
Z = (6 * np.random.RandomState(0).randn(30, 2, 8, 4)).astype(np.float32)
RANDOM = np.random.RandomState(1)
Y = np.where(RANDOM.rand(30, 2, 8) < 0.6, Z.argmax(-1), RANDOM.randint(4, size=(30, 2, 8)))


def flat(state):
    return np.hstack([np.ravel(leaf) for leaf in state])


@jax.jit
def by_loss(z, y, state, weights=None):
    def total(z):
        losses, following = AUTO.apply(z, y, state, weights=weights)
        return losses.sum(), following

    return jax.grad(total, has_aux=True)(z)


@jax.jit
def by_clip(z, y, state, weights=None):
    grad_fn = rc.value_and_factored_grad(lambda z: rc.margin(z, y), CE, labels=y, weights=weights)
    return rc.auto_cl_clip(4).update(grad_fn(z)[1], state, logits=z)


def test_both_forms_weigh_each_label_as_the_documented_rule_says():
    state, clip_state, sums = AUTO.init(), rc.auto_cl_clip(4).init(None), np.zeros((2, 4))
    mean_p = log_knee = muted = pull = 0
    for step, (z, y) in enumerate(zip(Z, Y, strict=True)):
        grads, state = by_loss(z, y, state)
        clipped, clip_state = by_clip(z, y, clip_state)
        softmax, hot, d = special.softmax(z.astype(float), -1), np.eye(4)[y], float(state.disputed)
        p, kept = (softmax * hot).sum(-1), step / (step + 5)
        sums = kept * sums + [np.bincount(y.ravel(), p.ravel() ** n, 4) for n in (1, 2)]
        mean_p = kept * mean_p + (1 - kept) * p.mean()
        log_knee = np.clip(log_knee + 2 * (1.75 * d * min(1, mean_p / (1 - d)) - muted), -12, 0)
        weight = np.minimum(p * sums[0, y] / sums[1, y] / np.exp(log_knee), 1) ** (4 * d**0.5)
        muted, pull = 1 - weight.mean(), kept * pull + (1 - kept) * (weight * (1 - p)).mean()
        weight = np.minimum(weight + 0.1 * pull, 1)
        assert_allclose(grads, weight[..., None] * (softmax - hot), atol=2e-5)
        assert_allclose(16 * clipped, grads, atol=2e-5)
    assert 0.2 < state.clipped == pytest.approx(clip_state.clipped)


def noisy_batches(classes, wrong, sureness, size=2000, steps=20):
    """Labels drawn from the softmax of logits / sureness, of which some move to another class."""
    random = np.random.RandomState(classes)
    z = 4 * random.randn(steps, size, classes)
    y = (z + random.gumbel(size=z.shape)).argmax(-1)
    moved = (y + random.randint(1, classes, y.shape)) % classes
    return (sureness * z).astype(np.float32), np.where(random.rand(*y.shape) < wrong, moved, y)


@jax.jit
def last_state(z, y):
    auto = rc.auto_cross_entropy(z.shape[-1])
    return jax.lax.scan(
        lambda state, batch: (auto.apply(*batch, state)[1], 0), auto.init(), (z, y)
    )[0]


@pytest.mark.parametrize("sureness", [0.3, 1, 3])
@pytest.mark.parametrize("wrong", [0, 0.3])
@pytest.mark.parametrize("classes", [2, 6])
def test_wrong_labels_are_disputed_and_overlap_is_not(classes, wrong, sureness):
    assert last_state(*noisy_batches(classes, wrong, sureness)).disputed == pytest.approx(
        wrong, abs=0.06
    )


@pytest.mark.parametrize("mask", [-np.inf, -1e9])
def test_classes_that_are_ruled_out_raise_no_dispute(mask):
    z, y = noisy_batches(6, 0, 3, steps=5)
    padded = np.pad(z, [(0, 0), (0, 0), (0, 200)], constant_values=mask)
    assert last_state(padded, y).disputed <= last_state(z, y).disputed < 0.06


def test_with_no_label_disputed_the_gradient_is_cross_entropys_even_for_the_hardest():
    z, y = noisy_batches(6, 0, 1)
    state, auto = last_state(z, y), rc.auto_cross_entropy(6)
    y[0, 0] = z[0, 0].argmin()
    grads = jax.jit(jax.grad(lambda z: auto.apply(z, y[0], state)[0].sum()))(z[0])
    assert_allclose(grads, special.softmax(z[0], -1) - np.eye(6)[y[0]], atol=1e-5)


def test_two_classes_have_one_state_as_logits_as_a_head_and_as_a_clip_without_logits():
    (z,), (y,) = noisy_batches(2, 0.3, 1, steps=1)
    head, clip, scores = rc.auto_sigmoid_cross_entropy(), rc.auto_cl_clip(2), z[:, 1] - z[:, 0]

    @jax.jit
    def states():
        grad_fn = rc.value_and_factored_grad(lambda s: rc.binary_margin(s, y), CE, labels=y)
        by_clip = clip.update(grad_fn(scores)[1], clip.init(None))[1]
        return by_clip, head.apply(scores, y, head.init())[1]

    expected = last_state(z[None], y[None])
    for state in states():
        assert state.disputed == expected.disputed > 0.2
        assert_allclose([state.tau, state.muted], [expected.tau, expected.muted], rtol=1e-4)


def test_misuse_names_the_remedy():
    clip, z, y = rc.auto_cl_clip(4), Z[0, 0], Y[0, 0]
    with pytest.raises(TypeError, match="value_and_factored_grad"):
        clip.update(jnp.ones(2), clip.init(None))
    with pytest.raises(ValueError, match="no link"):
        grads = rc.value_and_factored_grad(lambda m: m, rc.losses.hinge())(jnp.ones(2))[1]
        clip.update(grads, clip.init(None))
    grads = rc.value_and_factored_grad(lambda z: rc.margin(z, y), CE)(z)[1]
    with pytest.raises(ValueError, match=r"update\(factored, state, params, logits=logits\)"):
        clip.update(grads, clip.init(None))
    with pytest.raises(ValueError, match=r"shape \(8, 4\)"):
        clip.update(grads, clip.init(None), logits=z.T)
    with pytest.raises(ValueError, match="num_classes"):
        rc.auto_cl_clip(2.5)
    with pytest.raises(TypeError, match="auto_cl_clip"):
        rc.cl_clip("auto")


def test_a_step_of_the_plain_rule_is_one_of_the_papers_bounded_loss():
    z, y = Z[0, 0], np.zeros(8, int)
    plain = rc.auto_cross_entropy(4, rule=rc.TauRule.plain())

    def total(z):
        losses, state = plain.apply(z, y, plain.init())
        return losses.sum(), state.tau

    grads, tau = jax.jit(jax.grad(total, has_aux=True))(z)
    expected = jax.jit(jax.grad(lambda z: rc.phuber_cross_entropy(z, y, tau).sum()))(z)
    assert_allclose(grads, expected, atol=1e-5)


def test_a_class_that_the_model_has_lost_keeps_its_pull():
    y, state = np.arange(40) % 4, AUTO.init()
    z = 4.0 * np.eye(4)[np.where(np.arange(40) % 5 < 2, (y + 1) % 3, y)] - 30.0 * np.eye(4)[3]
    z[y == 3] = [0, 0, 0, -12]
    for _ in range(200):
        grads, state = by_loss(z, y, state)
    pull = -grads[np.arange(40), y]
    assert pull[y == 3].min() > 0.99 and state.muted > 0.1


def test_padding_leaves_no_trace_and_hard_labels_may_be_written_as_soft_ones():
    z, y = Z[0, 0], Y[0, 0]
    grads, state = by_loss(z, y, AUTO.init())
    padded = np.vstack([z, np.full(4, np.nan)]), np.append(y, -100), AUTO.init(), np.arange(9) < 8
    for found, kept in (by_loss(*padded), by_loss(z, np.eye(4)[y], AUTO.init())):
        assert_allclose(found[:8], grads, atol=1e-6)
        assert not found[8:].any()
        assert_allclose(flat(kept), flat(state), rtol=1e-5, atol=1e-4)


def test_soft_labels_have_optaxs_value_and_unclipped_its_gradient():
    z, targets = Z[0] / 60, np.random.RandomState(2).dirichlet(np.ones(4), (2, 8))
    assert_allclose(
        AUTO.apply(z, targets, AUTO.init())[0], optax.softmax_cross_entropy(z, targets), rtol=1e-5
    )
    targets = special.softmax(1.2 * Z[0], -1)  # As from a teacher that agrees with the model.
    grads = by_loss(Z[0], targets, AUTO.init())[0]
    assert_allclose(grads, special.softmax(Z[0], -1) - targets, atol=1e-5)


@pytest.mark.parametrize("form", [by_loss, by_clip])
def test_a_bad_label_shows_in_the_gradient_and_does_not_freeze_tau(form):
    state = sound = AUTO.init()
    bad = np.arange(8) == 0
    for z, y in zip(Z[:, 0], Y[:, 0], strict=True):
        grads, state = form(z, np.where(bad, -100, y), state)
        sound = form(z, y, sound, ~bad)[1]
        assert np.isnan(grads).any()
    assert_allclose([state.tau, state.mean_p], [sound.tau, sound.mean_p], rtol=1e-4)


def test_a_bad_label_that_the_caller_masks_afterwards_does_no_harm():
    y = np.array([-100, 1])
    grads = jax.grad(lambda z: jnp.where(y >= 0, AUTO.apply(z, y, AUTO.init())[0], 0).sum())(
        Z[0, 0, :2]
    )
    assert np.isfinite(grads).all() and not grads[0].any()


@given(st.integers(0, 2**32 - 1), st.sampled_from([0.1, 30.0, 1e4]))
def test_no_gradient_is_ever_larger_than_cross_entropys(seed, spread):
    random, state = np.random.RandomState(seed), AUTO.init()
    for _ in range(3):
        z, y = spread * random.randn(2, 8, 4).astype(np.float32), random.randint(4, size=(2, 8))
        grads, state = by_loss(z, y, state)
        assert (np.abs(grads) <= np.abs(special.softmax(z, -1) - np.eye(4)[y]) + 1e-3).all()
        assert np.isfinite(flat(state)).all()


@pytest.mark.slow
def test_devices_keep_the_state_of_the_whole_batch():
    split = jax.vmap(lambda z, y: AUTO.apply(z, y, AUTO.init(), axis_name="d")[1], axis_name="d")
    for each, whole in zip(split(Z[0], Y[0]), AUTO.apply(Z[0], Y[0], AUTO.init())[1], strict=True):
        assert_allclose(each[1], whole, rtol=1e-5, atol=1e-4)


def fit_mlp(loss, state, x, y, outputs, steps=1500):
    """The outputs of a small network after training with `loss(logits, labels, state)`."""
    keys, tx = jax.random.split(jax.random.key(0), 3), optax.adam(3e-3)
    shapes = (x.shape[-1], 128), (128, outputs)
    params = [jax.random.normal(k, s) / s[0] ** 0.5 for k, s in zip(keys, shapes, strict=False)]

    def net(params, x):
        return jax.nn.relu(x @ params[0]) @ params[1]

    def step(carry, rows):
        params, moments, state = carry

        def mean(params):
            losses, following = loss(net(params, jnp.asarray(x)[rows]), jnp.asarray(y)[rows], state)
            return losses.mean(), following

        grads, state = jax.grad(mean, has_aux=True)(params)
        updates, moments = tx.update(grads, moments)
        return (optax.apply_updates(params, updates), moments, state), None

    rows = jax.random.randint(keys[2], (steps, 64), 0, len(x))
    params = jax.lax.scan(step, (params, tx.init(params), state), rows)[0][0]
    return lambda x: np.asarray(net(params, x))


@pytest.mark.slow
@pytest.mark.parametrize("missing", [0, 0.4])
def test_no_sigmoid_head_does_worse_than_under_cross_entropy(missing):
    random, truth = np.random.RandomState(0), np.arange(4000) % 26
    x = (random.randn(26, 20)[truth] + 0.5 * random.randn(4000, 20)).astype(np.float32)
    tags = np.eye(26)[truth] * (random.rand(4000, 1) >= missing)
    auto = rc.auto_sigmoid_cross_entropy(26)
    recalls = [
        np.bincount(
            truth[2000:],
            fit_mlp(loss, auto.init(), x[:2000], tags[:2000], 26)(x[2000:])[
                np.arange(2000), truth[2000:]
            ]
            > 0,
        )
        / 77
        for loss in (auto.apply, lambda z, y, s: (optax.sigmoid_binary_cross_entropy(z, y), s))
    ]
    assert recalls[0].min() > recalls[1].min() - 0.1
    assert recalls[0].mean() > recalls[1].mean() - 0.01


@pytest.mark.slow
def test_flipped_preferences_are_resisted():
    random = np.random.RandomState(0)
    pairs = random.randn(4000, 2, 20).astype(np.float32)
    better = (pairs[:, 0] - pairs[:, 1]) @ random.randn(20) > 0
    shown = np.where((better ^ (random.rand(4000) < 0.3))[:, None, None], pairs, pairs[:, ::-1])
    auto, scores = rc.auto_sigmoid_cross_entropy(), []
    for loss in (auto.apply, lambda z, y, s: (optax.sigmoid_binary_cross_entropy(z, y), s)):

        def on_pairs(rewards, y, state, loss=loss):
            return loss(rewards[:, 0, 0] - rewards[:, 1, 0], y, state)

        rewards = fit_mlp(on_pairs, auto.init(), shown[:2000], np.ones(2000), 1)(pairs[2000:])
        scores.append(np.mean((rewards[:, 0, 0] > rewards[:, 1, 0]) == better[2000:]))
    assert scores[0] > scores[1] + 0.05
