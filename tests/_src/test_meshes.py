"""Every form under an explicit mesh. With fewer than four devices, one test reruns this file."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import robust_clip as rc

RANDOM = np.random.RandomState(0)
Z = 4 * RANDOM.randn(8, 4, 6).astype(np.float32)
Y = np.where(RANDOM.rand(8, 4) < 0.7, Z.argmax(-1), RANDOM.randint(6, size=(8, 4)))
HOT = np.eye(6, dtype=np.float32)[Y]


def of_loss(form, state, **keywords):
    def step(z, y):
        def mean(z):
            losses, following = form.apply(z, y, state, **keywords)
            return losses.mean(), following

        return jax.grad(mean, has_aux=True)(z)

    return step


def of_clip(by_class):
    def step(z, y):
        tx = optax.chain(rc.auto_cl_clip(6), optax.sgd(1.0))
        grad_fn = rc.value_and_factored_grad(
            lambda z: rc.margin(z, y), rc.losses.cross_entropy(), labels=y if by_class else None
        )
        return tx.update(grad_fn(z)[1], tx.init(z), logits=z)

    return step


def of_method(method):
    def step(z, y):
        state = method.init(rc.methods.Setup(8, 6, 1, 10))
        return of_loss(method, state)(z, rc.methods.Batch(y, jnp.arange(8), 3))

    return step


SOFTMAX, SIGMOID = rc.auto_cross_entropy(6), rc.auto_sigmoid_cross_entropy(6)
FORMS = {
    "softmax": (of_loss(SOFTMAX, SOFTMAX.init(), ignore_label=0), Z, Y),
    "soft labels": (of_loss(SOFTMAX, SOFTMAX.init()), Z, 0.9 * HOT + 0.1 / 6),
    "sigmoid": (of_loss(SIGMOID, SIGMOID.init()), Z, HOT),
    "clip": (of_clip(by_class=True), Z, Y),
    "clip without labels": (of_clip(by_class=False), Z, Y),
    "adaptive": (of_method(rc.methods.Adaptive()), Z[:, 0], Y[:, 0]),
}

if jax.device_count() < 4:

    @pytest.mark.slow
    def test_on_four_devices(python):
        assert "18 passed" in python.run("-m", "pytest", "-q", __file__, JAX_NUM_CPU_DEVICES="4")

else:

    @pytest.mark.parametrize("axes", [("batch", None), (None, "class"), ("batch", "class")])
    @pytest.mark.parametrize("name", FORMS)
    def test_a_sharded_step_is_the_unsharded_one(name, axes):
        step, z, y = FORMS[name]
        expected = jax.jit(step)(z, y)
        mesh = jax.make_mesh((2, 2), ("batch", "class"), (jax.sharding.AxisType.Explicit,) * 2)
        spec = axes[0], *[None] * (z.ndim - 2), axes[1]
        z, y = (
            jax.device_put(x, NamedSharding(mesh, PartitionSpec(*spec[: x.ndim]))) for x in (z, y)
        )
        with jax.set_mesh(mesh):
            found = jax.jit(step)(z, y)
        for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
            assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3 if np.ndim(ours) == 2 else 1e-6)
