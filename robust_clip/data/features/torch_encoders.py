"""Frozen encoders that do not run in JAX, through PyTorch. No remote code is run."""

# The libraries are an extra, and take seconds to import.
# ruff: noqa: PLC0415

import importlib.util
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from robust_clip.data.features.tokens import start_of
from robust_clip.models.pretrained.hub import Snapshot

INSTALL = 'pip install "robust_clip[encoders]"'


def installed() -> bool:
    return all(map(importlib.util.find_spec, ("torch", "sentence_transformers")))


def of_text(
    snapshot: Snapshot, max_length: int | None, prefix: str | None
) -> Callable[[Sequence[str]], np.ndarray]:
    device = _prepare(snapshot)
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(snapshot.folder), device=device, trust_remote_code=False)
    model.max_seq_length = max_length or model.max_seq_length

    def encode(texts: Sequence[str]) -> np.ndarray:
        starts = [start_of(text, model.max_seq_length or len(text)) for text in texts]
        vectors = model.encode(
            starts, prompt=prefix, batch_size=len(texts), show_progress_bar=False
        )
        return np.asarray(vectors)

    encode(["A trial."])
    return encode


def of_pictures(snapshot: Snapshot) -> Callable[[Sequence[Image.Image]], np.ndarray]:
    device = _prepare(snapshot)
    import torch
    from transformers import AutoModel
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    model, loading = AutoModel.from_pretrained(
        snapshot.folder, trust_remote_code=False, output_loading_info=True
    )
    prepare = AutoImageProcessor.from_pretrained(snapshot.folder, trust_remote_code=False)
    model = getattr(model, "vision_model", model).to(device).eval()
    # A classifier's checkpoint lacks the pooler, which would then be random.
    pooled = not any("pooler" in key for key in loading["missing_keys"])

    def encode(images: Sequence[Image.Image]) -> np.ndarray:
        with torch.inference_mode():
            found = model(**prepare(images, return_tensors="pt").to(device))
        vectors = found.get("pooler_output") if pooled else None
        vectors = found.last_hidden_state[:, 0] if vectors is None else vectors
        return vectors.flatten(1).float().cpu().numpy()

    return encode


def _prepare(snapshot: Snapshot) -> str:
    """Fetches the weights, quietens transformers, and names the device."""
    import torch
    import transformers

    if not snapshot.fetch(["model*.safetensors", "*/model.safetensors"]):
        # transformers reads these with PyTorch's weights_only loader, which runs no code.
        snapshot.fetch(["*pytorch_model.bin"])
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
