"""Writes a fine-tuned model as a folder that transformers loads."""

from collections.abc import Mapping

import numpy as np
import safetensors.numpy

from robust_clip._src.errors import InputError
from robust_clip.data.features.featuriser import Featuriser
from robust_clip.data.features.model_inputs import ModelInputs
from robust_clip.data.features.words import WordFeaturiser
from robust_clip.experiment import export_inputs, fine_tuning
from robust_clip.experiment.trained import Run
from robust_clip.models.model import Committee
from robust_clip.models.pretrained import resnet
from robust_clip.models.pretrained.embeddings import Patches, resize_positions
from robust_clip.models.pretrained.fine_tuned import FineTuned
from robust_clip.models.pretrained.transformer import HEAD, Config
from robust_clip.runs import storage
from robust_clip.targets import Preference, Tags
from robust_clip.training.classifier import Classifier

# These describe the model that was started from, and would be false of this one.
_OUTDATED = ("_name_or_path", "num_labels", "_num_labels", "torch_dtype", "finetuning_task")
# These decide whether a pipeline applies a softmax, a sigmoid or nothing.
_PROBLEMS: dict[type, str] = {Tags: "multi_label_classification", Preference: "regression"}


def export(run: Run, output: str, weights: str = "last") -> list[str]:
    """Returns notes on what the caller of the exported model must do for itself."""
    inputs = run._featuriser()
    folder = storage.as_folder(output)
    if not inputs.pretrained or not isinstance(inputs, ModelInputs | WordFeaturiser):
        raise InputError(
            f"{run.workdir} was not trained with --model=hf:NAME, so transformers has no class for "
            "it. In Python, rc.load(workdir) predicts with it."
        )
    if storage.is_remote(folder):
        raise InputError(
            f"--output={output}: it must be on a disk. Copy it to a bucket afterwards."
        )
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"--output={output} exists, and export replaces nothing. Name another.")
    classifier = run._classifier(weights, inputs)
    if isinstance(classifier.model, Committee):
        raise InputError(
            f"--method={run.config['method']} predicts with the mean of two networks, and "
            "transformers loads only one."
        )
    model = fine_tuning.of(classifier.model)
    assert model
    arrays, changes = _arrays(classifier, run._logit_scale(weights), inputs)
    names = ["reward"] if isinstance(run._target, Preference) else run._data["classes"]
    config = model.snapshot.read("config.json") | changes
    config = {key: value for key, value in config.items() if key not in _OUTDATED} | {
        "id2label": dict(enumerate(names)),
        "label2id": {name: index for index, name in enumerate(names)},
        "problem_type": _PROBLEMS.get(type(run._target), "single_label_classification"),
        "dtype": "float32",
    }
    with storage.writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with storage.staged_in(folder.parent) as partial:
            export_inputs.write_json(partial / "config.json", config)
            stored = safetensors.numpy.save(dict(arrays), {"format": "pt"})
            (partial / "model.safetensors").write_bytes(stored)
            export_inputs.write(partial, model.snapshot, inputs)
            run._access.restrict(partial)
            partial.replace(folder)
    return export_inputs.left_to_the_caller(model.snapshot, inputs)


def _arrays(
    classifier: Classifier, scale: float, inputs: Featuriser
) -> tuple[Mapping[str, np.ndarray], Config]:
    """The weights as transformers names them, and what they change in config.json."""
    model, params = fine_tuning.of(classifier.model), dict(classifier.weights["params"])

    def as_predicted(layer: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """With the calibration's scale, and the threshold of a run that optimised AUC."""
        bias = np.array(layer["bias"])
        bias[-1] -= classifier.threshold
        return layer | {"kernel": scale * layer["kernel"], "bias": scale * bias}

    if isinstance(model, resnet.PretrainedResNet):
        params[HEAD] = as_predicted(params[HEAD])
        arrays = model.as_stored(classifier.weights | {"params": params})
        return arrays, {"architectures": [resnet.CLASSIFIER]}
    assert isinstance(model, FineTuned)
    params = (model.constants() or {}) | params
    params[HEAD] = params[HEAD] | {"output": as_predicted(params[HEAD]["output"])}
    checkpoint, embeddings = model.checkpoint, model.module.embeddings
    family = checkpoint.family.of_words() if inputs.window else checkpoint.family
    changes: dict[str, object] = {"architectures": [family.classifier]}
    if isinstance(embeddings, Patches) and not checkpoint.family.resizes_positions:
        changes["image_size"] = inputs.shape[0]
        grid = inputs.shape[0] // embeddings.patch
        positions = resize_positions(params["embeddings"]["positions"], grid, grid)
        params["embeddings"] = params["embeddings"] | {"positions": positions}
    arrays = checkpoint.as_stored(params, family)
    # Classifying never reads this one, but transformers warns if it is missing.
    mask_token = f"{checkpoint.family.body}.embeddings.mask_token"
    if (unused := checkpoint.tensor(mask_token)) is not None:
        arrays[mask_token] = unused
    return arrays, changes
