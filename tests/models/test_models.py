import dataclasses

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from robust_clip.models import MODELS, _products
from robust_clip.models.augmentation import Shift, crop_and_flip
from robust_clip.models.fastnet import FastNet
from robust_clip.models.layers import Conv, ConvPool, dropout, global_max_pool
from robust_clip.models.model import Problem
from robust_clip.models.resnet import ResNet
from robust_clip.targets import Classes
from robust_clip.training.muon import orthogonalize


def random_variables(model, *inputs):
    random, shapes = (
        np.random.RandomState(0),
        jax.eval_shape(model.init, jax.random.key(0), *inputs),
    )
    return jax.tree.map(lambda leaf: 0.3 * random.randn(*leaf.shape).astype(leaf.dtype), shapes)


def assert_paths_agree(model, x, *rest, tolerance=2e-5):
    variables = random_variables(model, x)

    def run(native):
        def loss(params, x):
            path = dataclasses.replace(model, native=native)
            y, changed = path.apply(variables | {"params": params}, x, *rest, mutable="batch_stats")
            return (y * jnp.cos(jnp.arange(y.size).reshape(y.shape))).sum(), (y, changed)

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(variables["params"], x)

    for products, native in zip(*map(jax.tree.leaves, (run(False), run(True))), strict=True):
        assert_allclose(products, native, atol=tolerance * np.abs(native).max())


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (Conv(8, 3), (2, 8, 8, 16)),
        (Conv(4, 3), (3, 7, 5, 16)),
        (Conv(4, 3), (2, 19, 6, 16)),
        (Conv(4, 3, pool=True), (2, 9, 18, 16)),
        (Conv(4, 3), (2, 6, 6, 3)),
        (Conv(4, 3, 2), (2, 7, 8, 16)),
        (Conv(4, 7, 2), (2, 9, 12, 3)),
        (Conv(4, 1, 2), (2, 7, 8, 5)),
        (Conv(4, 3, pool=True), (2, 7, 10, 16)),
        (Conv(4, 3, pool=True), (2, 5, 6, 3)),
        (ConvPool(6, 2), (3, 12, 13, 1)),
        (ConvPool(4, 0, True), (3, 11, 10, 3)),
    ],
)
def test_products_and_native_layers_give_the_same_outputs_and_gradients(layer, shape):
    x = np.random.RandomState(1).randn(*shape).astype(np.float32)
    if isinstance(layer, ConvPool):  # Winograd's rounding would break the ties.
        x[0] = 1  # A flat image ties every corner of a max pool.
    assert_paths_agree(layer, x)


@pytest.mark.slow
@pytest.mark.parametrize("bottleneck", [False, True])
def test_both_paths_of_a_resnet_agree(bottleneck):
    x = np.random.RandomState(1).randn(4, 6, 6, 3).astype(np.float32)
    keys = jax.random.split(jax.random.key(0), 4)
    assert_paths_agree(ResNet(3, (1, 1), bottleneck, 16), x, keys, tolerance=1e-3)


def test_the_global_pool_gives_its_gradient_to_the_first_largest_pixel():
    x = jnp.array([[1, 5], [3, 5], [2, -1], [0, 4]], jnp.float32).reshape(1, 2, 2, 2)
    pooled, pull_back = jax.vjp(global_max_pool, x)
    (gradient,) = pull_back(jnp.array([[10.0, 20.0]]))
    assert pooled.tolist() == [[3, 5]]
    assert gradient.reshape(4, 2).tolist() == [[0, 20], [10, 0], [0, 0], [0, 0]]


@pytest.mark.slow
def test_both_paths_of_a_wide_fastnet_have_the_same_gradient():
    """At this size, XLA with AVX-512 rounds the last layer differently in the backward pass."""
    x = np.random.RandomState(0).randn(50, 32, 32, 3).astype(np.float32)
    variables = jax.jit(FastNet(10, 128).init)(jax.random.key(0), x)

    def gradient_norm(native):
        def loss(params):
            model, given = FastNet(10, 128, native=native), variables | {"params": params}
            return (model.apply(given, x, jnp.zeros(50), mutable="batch_stats")[0] ** 2).sum()

        # The other tests' level of 0 fuses no product with a sum, so nothing rounds differently.
        gradient = jax.jit(jax.grad(loss), compiler_options={"xla_backend_optimization_level": 3})
        return float(optax.tree.norm(gradient(variables["params"])))

    assert gradient_norm(False) == pytest.approx(gradient_norm(True), rel=1e-3)


def test_fastnet_whitens_the_patches_that_it_starts_from():
    x = np.random.RandomState(1).randn(50, 9, 8, 3).cumsum(2).astype(np.float32)
    variables = jax.jit(FastNet(3, 3).init)(jax.random.key(0), x)
    patches = [
        x[:, i : i + 2, j : j + 2].reshape(50, 12) for i in (0, 2, 4, 6) for j in (0, 2, 4, 6)
    ]
    white = np.concatenate(patches) @ variables["batch_stats"]["whitening"]
    assert_allclose(white.T @ white / len(white), np.eye(12), atol=0.01)


def test_muon_keeps_the_singular_vectors_and_evens_the_values():
    matrix = np.random.RandomState(0).randn(40, 6) * [1, 1, 2, 3, 5, 8]
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    inner = left.T @ orthogonalize(matrix) @ right.T
    assert_allclose(inner, np.eye(6), atol=0.35)
    assert_allclose(inner, np.diag(np.diag(inner)), atol=1e-4)


def test_a_layer_takes_the_parameters_of_the_stock_one():
    x, stock = np.random.RandomState(1).randn(2, 8, 8, 16), nn.Conv(4, (3, 3), use_bias=False)
    variables = random_variables(stock, x)
    chex.assert_trees_all_close(
        Conv(4, 3, native=False).apply(variables, x), stock.apply(variables, x), atol=1e-4
    )


@pytest.mark.parametrize(
    ("settings", "shape", "count"),
    [
        ({"model": "lenet"}, (28, 28, 1), 61_706),
        ({"model": "resnet18", "width": 64}, (32, 32, 3), 11_173_962),
        ({"model": "resnet50", "width": 64}, (32, 32, 3), 23_520_842),
        # torchvision's has 25,557,032, with 990 more classes of 2,049 each.
        ({"model": "resnet50_imagenet", "width": 64}, (224, 224, 3), 25_557_032 - 990 * 2049),
        ({"model": "cnn"}, (28, 28, 1), 26 * 18 + 451 * 48 + 769 * 800 + 801 * 400 + 401 * 10),
        ({"model": "linear"}, (7,), 80),
    ],
)
def test_parameter_counts_are_those_of_the_published_networks(settings, shape, count):
    model = (
        MODELS[settings["model"]]
        .make(settings | {"dropout": 0}, Problem(shape, Classes(10)))
        .module
    )
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, *shape)))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes["params"])) == count


@pytest.mark.parametrize("fill", ["constant", "reflect"])
def test_augmentation_gives_every_shift_and_mirror_image_and_nothing_else(fill):
    image = np.arange(1, 37, dtype=np.uint8).reshape(6, 6, 1)
    padded = np.pad(image, [(4, 4), (4, 4), (0, 0)], fill)
    crops = [padded[i : i + 6, j : j + 6] for i in range(9) for j in range(9)]
    found = jax.jit(crop_and_flip, static_argnums=2)(
        np.stack([image] * 3000), jax.random.split(jax.random.key(0), 3000), Shift(4, fill)
    )
    assert {x.tobytes() for x in np.asarray(found)} == {
        c[:, ::s].tobytes() for c in crops for s in (1, -1)
    }


def test_dropout_keeps_the_mean_and_is_off_in_evaluation():
    x, keys = jnp.ones((50, 200)), jax.random.split(jax.random.key(0), 50)
    dropped = dropout(x, 0.25, keys, 0)
    assert_allclose([dropped.mean(), (dropped == 0).mean()], [1, 0.25], atol=0.02)
    assert dropout(x, 0.25, None, 0) is x


def test_a_batch_that_goes_in_uneven_chunks_is_convolved_alike():
    x = np.random.RandomState(1).randn(7, 88, 88, 16).astype(np.float32)
    kernel = np.zeros((3, 3, 16, 4), np.float32)
    assert "scan" in str(jax.make_jaxpr(lambda x: _products.convolve(x, kernel, 1, 1))(x))
    assert_paths_agree(Conv(4, 3, pool=True), x)


@pytest.mark.parametrize("name", ["fastnet", "lenet", "cnn", "resnet18"])
@pytest.mark.parametrize("native", [False, True])
def test_only_native_convolutions_compute_in_bfloat16(name, native):
    settings = {"width": 18, "mirror": False, "dropout": 0}
    module = MODELS[name].make(settings, Problem((16, 16, 3), Classes(10))).module
    module, x = module.clone(native=native), jnp.zeros((2, 16, 16, 3), "bfloat16")
    program = jax.make_jaxpr(module.apply)(jax.eval_shape(module.init, jax.random.key(0), x), x)
    narrow = [step for step in program.eqns if step.outvars[0].aval.dtype == "bfloat16"]
    assert bool(narrow) == native
