"""Every model, clip and method lowers for GPUs and TPUs. Run as a script, it does the lowering."""

import re
import sys

import jax
import numpy as np
import pytest


def waits_for_host(module):
    """Whether it branches, or has a loop that does not count up to a constant."""
    conditions = re.findall(r"stablehlo\.while.*?cond \{(.*?)\} do \{", module, re.S)
    assert conditions
    counted = r"\s*%\S+ = stablehlo.compare +LT, %iterArg\w*, %c\w*,.*\s*stablehlo.return.*\s*"
    branches = re.search(r"stablehlo\.(case|if)\b", module)
    return bool(branches) or not all(re.fullmatch(counted, text) for text in conditions)


def test_the_check_tells_a_counted_loop_from_any_other():
    def lowered(function):
        exported = jax.export.export(jax.jit(function), platforms=["cuda"])(np.int32(3))
        return exported.mlir_module()

    assert not waits_for_host(lowered(lambda n: jax.lax.fori_loop(0, 3, jax.lax.add, n)))
    assert waits_for_host(lowered(lambda n: jax.lax.fori_loop(0, n, jax.lax.add, n)))


def lower_everything():
    from robust_clip.experiment import task
    from robust_clip.experiment.settings import Settings
    from robust_clip.methods._choices import METHODS
    from robust_clip.models import MODELS
    from robust_clip.training import calls, classifier, devices, feed, loop
    from robust_clip.training.clips import CLIPS
    from tests import tiny_models

    jax.default_backend = lambda: "gpu"
    x, y = np.zeros((16, 16, 16, 3), np.uint8), np.arange(16) % 2
    small = {"fastnet": {"width": 3}, "resnet18": {"width": 1}, "resnet50": {"width": 1}}
    small["resnet50_imagenet"] = {"width": 1}
    cases = [{"model": name, "clip": "cl", **small.get(name, {})} for name in MODELS]
    cases[-1]["model"] = f"hf:{tiny_models.FOLDER}/resnet"
    cases += [{"model": f"hf:{tiny_models.FOLDER}/dinov2", "train_layers": 1, "augment": True}]
    cases += [{"model": "linear", "clip": name, "tau": 2} for name in CLIPS]
    cases += [{"model": "linear", "method": name} for name in METHODS]
    cases += [{"model": "linear", "objective": "auc"}, {"model": "lenet", "dtype": "bfloat16"}]
    cases += [{"model": "linear", "mixup": 1, "augment": True, "ema": 0.9, "example_history": True}]
    for case in cases:
        job = task.prepare(
            Settings.of(dataset=(x, y, x, y), batch_size=8, noise_rate=0.2, **case)
        ).job
        resident, sample = feed.Resident.of([job.data]), feed.sample(job)
        state = loop.state_shapes(job)

        def each(tree):
            return jax.tree.map(
                lambda a: jax.ShapeDtypeStruct((jax.device_count(), *a.shape), a.dtype), tree
            )

        batches, number = next(feed.stacks(job, 0, resident))[0], each(np.int32(0))
        stack = next(classifier.stacks(job.model, job.data.scaling, job.data.test))
        program = each(job.program)
        programs = [
            (calls._in_place, each(state), program, batches, None, number, resident.x),
            (loop._initialize, program, each(sample)),
            (classifier.combined_outputs, program.network, each(state.weights), stack),
        ]
        for function, *arguments in programs:
            jitted = jax.jit(function)
            exported = jax.export.export(jitted, platforms=("cuda", "tpu"))(*arguments)
            text = exported.mlir_module()
            assert exported.nr_devices == jax.device_count(), case
            assert "callback" not in text and "xf64>" not in text, case
            if function is calls._in_place:
                convolves = not case["model"].endswith(("linear", "mlp", "dinov2"))
                assert ("stablehlo.convolution" in text) == convolves, case
                # A module for two platforms branches on which it is.
                alone = jax.export.export(jitted, platforms=["cuda"])(*arguments).mlir_module()
                branches = case.get("method") in ("forward", "consistent", "elr_plus")
                assert not waits_for_host(alone) or branches, case
                assert jax.device_count() == 1 or "all_reduce" in text, case
    assert devices.is_accelerator()
    print("all lowered")


@pytest.mark.slow
@pytest.mark.parametrize("count", ["1", "2"])
def test_lowering_for_cuda_and_tpu(python, count):
    assert "all lowered" in python.run(__file__, JAX_NUM_CPU_DEVICES=count, JAX_PLATFORMS="cpu")


if __name__ == "__main__":
    sys.exit(lower_everything())
