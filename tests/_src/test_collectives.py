"""The library across four devices. With fewer, one test runs this file again with four."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from numpy.testing import assert_allclose

import robust_clip as rc

CE = rc.losses.cross_entropy()
RANDOM = np.random.RandomState(0)
W = RANDOM.randn(5).astype(np.float32)
# The first device has one class, and the last has only masked rows.
BATCH = (
    3 * RANDOM.randn(12, 5).astype(np.float32),
    np.array([1, 1, 1, 0, 1, 0] * 2),
    np.arange(12) < 8,
)


def slope_clip(clip):
    def compute(w, x, y, mask, axis):
        margin_fn = lambda w: rc.binary_margin(x @ w, y)  # noqa: E731
        loss, grads = rc.value_and_factored_grad(margin_fn, CE, weights=mask, axis_name=axis)(w)
        return loss, clip.update(grads, clip.init(w))

    return compute


def per_example(w, x, y, mask, axis):
    clip = rc.per_example_clip(1.0, axis_name=axis)
    w = w + 0 * x[0]  # It varies over devices now, so shard_map does not sum its gradients.
    grads = jax.vmap(jax.grad(lambda w, x, y: CE(rc.binary_margin(x @ w, y))), (None, 0, 0))(
        w, x, y
    )
    return clip.update(grads, clip.init(w), weights=mask)


def risk(function):
    def compute(w, x, y, mask, axis):
        value, grads = jax.value_and_grad(
            lambda w: function(CE, x @ w, y, mask=mask, axis_name=axis)
        )(w)
        return value, grads if axis is None else jax.lax.pmean(grads, axis)

    return compute


CASES = [
    *map(slope_clip, (rc.cl_clip(2.0), rc.auto_cl_clip(2), rc.l_clip(0.5), rc.global_clip(0.1))),
    per_example,
    risk(rc.ber_risk),
    risk(rc.auc_risk),
]

if jax.device_count() < 4:

    @pytest.mark.slow
    def test_with_four_devices(python):
        output = python.run(
            "-m", "pytest", "-q", __file__, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu"
        )
        assert f"{4 * len(CASES)} passed" in output

else:

    @pytest.mark.parametrize("how", ["pmap", "vmap", "shard_map", "unchecked shard_map"])
    @pytest.mark.parametrize("compute", CASES)
    def test_splitting_the_batch_changes_nothing(compute, how):
        def split(w, *batch):
            return compute(w, *batch, "i")

        if "shard_map" in how:
            mesh = jax.sharding.Mesh(jax.devices()[:4], ("i",))
            specs = {
                "in_specs": (PartitionSpec(), *[PartitionSpec("i")] * 3),
                "out_specs": PartitionSpec(),
            }
            found = jax.jit(jax.shard_map(split, mesh=mesh, check_vma=how == "shard_map", **specs))(
                W, *BATCH
            )
        else:
            mapped = getattr(jax, how)(split, in_axes=0, axis_name="i")
            shards = (part.reshape(4, 3, *part.shape[1:]) for part in BATCH)
            found = jax.jit(mapped) if how == "vmap" else mapped
            found = jax.tree.map(lambda x: np.asarray(x)[3], found(jnp.tile(W, (4, 1)), *shards))
        expected = jax.jit(lambda: compute(W, *BATCH, None))()
        for mine, whole in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            assert_allclose(mine, whole, atol=1e-4 if mine.ndim == 2 else 2e-6)  # Likelihoods.
