import functools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import robust_clip as rc
from robust_clip._src.loss_choices import LOSSES

EVERY = pytest.mark.parametrize("name", sorted(set(rc.baselines.__all__) - {"asl"}))


def exact(name, z, y):
    """Each paper's formula as printed, at the default settings."""
    if name == "logit_clip" and (norm := mpmath.norm(z)) > 1.5:
        z = [value / norm / 1.5 for value in z]
    p = [mpmath.exp(value) / sum(map(mpmath.exp, z)) for value in z]
    ce, rce = -mpmath.log(p[y]), -sum(p[k] * -4 for k in range(len(z)) if k != y)
    nce = mpmath.log(p[y]) / sum(map(mpmath.log, p))
    u = [mpmath.log(max(value, mpmath.mpf("1e-7"))) - mpmath.log("1e-7") for value in p]
    return {
        "sce": ce / 10 + rce,
        "nce_rce": nce + rce,
        "nce_agce": nce + 4 * (mpmath.mpf(7) ** 1.5 - (6 + p[y]) ** 1.5) / 1.5,
        "anl": 5 * nce + 5 * (1 - u[y] / sum(u)),
        "logit_clip": ce,
    }[name]


@functools.cache
def with_gradient(name):
    return jax.jit(jax.value_and_grad(getattr(rc.baselines, name)))


@EVERY
@given(seed=st.integers(0, 2**32 - 1), scale=st.sampled_from([0.3, 3, 15]))
def test_values_and_gradients_match_exact_arithmetic(name, seed, scale):
    z = scale * np.random.RandomState(seed).randn(4).astype(np.float32)
    value, gradient = with_gradient(name)(z, seed % 4)
    with mpmath.workdps(60):
        point = [mpmath.mpf(float(x)) for x in z]
        slopes = [
            mpmath.diff(lambda *z: exact(name, z, seed % 4), point, tuple(map(int, axis)))
            for axis in np.eye(4)
        ]
        assert_allclose(value, float(exact(name, point, seed % 4)), rtol=2e-5, atol=1e-6)
    assert_allclose(gradient, np.array(slopes, float), rtol=1e-4, atol=2e-6)


@EVERY
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
def test_extreme_logits_are_safe_in_every_precision(name, dtype):
    big = min(float(jnp.finfo(dtype).max), 1e38)
    rows = [[0, 0, 0], [1e4, -1e4, 0], [-1e4, 1e4, 0], [-big, big, -big], [0, -np.inf, -np.inf]]
    for row in rows:
        value, gradient = with_gradient(name)(jnp.array(row, dtype), 0)
        assert (value.dtype, gradient.dtype) == (jnp.float32, dtype)
        assert np.isfinite(value) and np.isfinite(gradient).all(), row


@EVERY
def test_a_class_ruled_out_is_as_if_absent_and_a_bad_label_is_nan(name):
    z = jnp.array([[[0.5, 2.0, -1.0, -jnp.inf]] * 3])
    with jax.numpy_rank_promotion("raise"):
        values = getattr(rc.baselines, name)(z, jnp.array([[2, 4, -1]]))
    assert_allclose(values, [[float(exact(name, [0.5, 2, -1], 2)), np.nan, np.nan]], rtol=1e-5)


@pytest.mark.parametrize("name", ["nce_rce", "anl"])
def test_the_normalised_losses_sum_to_a_constant_over_labels(name):
    z = 4 * np.random.RandomState(0).randn(6, 1, 5).repeat(5, 1)
    totals = getattr(rc.baselines, name)(z, np.tile(np.arange(5), (6, 1))).sum(1)
    assert_allclose(totals, {"nce_rce": 1 + 4 * 4, "anl": 5 + 5 * 4}[name], rtol=1e-5)


def test_settings_may_be_traced_and_bad_ones_are_named():
    z = jnp.array([3.0, -4.0])
    continuous = jax.jit(lambda tau: rc.baselines.logit_clip(z, 1, tau, tau))(2.5)
    assert_allclose(continuous, np.logaddexp(0, 3.5), rtol=1e-6)
    with pytest.raises(ValueError, match="q must be positive"):
        rc.baselines.nce_agce(z, 0, q=0)


@pytest.mark.parametrize(("power", "shift"), [(4.0, 0.05), (0.0, 0.2), (2.0, 0.0)])
def test_asl_has_its_formula_and_its_weights_carry_no_gradient(power, shift):
    z, y = np.tile([-9, -3.5, -1, 0, 2, 12], (2, 1)), np.repeat([[1], [0]], 6, 1)
    p = 1 / (1 + np.exp(-z))
    q = np.maximum(p - shift, 0)
    values = np.where(y, -(1 - p) * np.log(p), -(q**power) * np.log1p(-q))
    slopes = np.where(y, -((1 - p) ** 2), (q > 0) * q**power * p * (1 - p) / (1 - q))
    loss = LOSSES["asl"].make({"asl_power": power, "asl_shift": shift})
    assert_allclose(loss(np.stack([z * 0 + 1, z + 1], -1), y), values, rtol=1e-5, atol=1e-7)
    gradient = jax.grad(lambda z: rc.baselines.asl(z, y, power, shift).sum())(z)
    assert_allclose(gradient, slopes, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("shift", [0.0, 0.05])
def test_asl_is_safe_at_extreme_logits_and_a_bad_label_is_nan(shift):
    both = jax.jit(jax.vmap(jax.value_and_grad(rc.baselines.asl), (0, 0, None, None)))
    z = jnp.array([1e4, -1e4, 1e4, -1e4, 0], jnp.float16)
    values, gradients = both(z, jnp.array([1, 1, 0, 0, 2]), 4.0, shift)
    sure_but_absent = -(0.95**4) * np.log(0.05) if shift else 1e4
    assert_allclose(values, [0, 1e4, sure_but_absent, 0, np.nan], rtol=1e-5)
    assert_allclose(gradients[:4], [0, -1, 0 if shift else 1, 0])
