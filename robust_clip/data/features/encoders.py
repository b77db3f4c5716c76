"""Runs a frozen pretrained encoder of text or pictures: in JAX if it can, or else in PyTorch.

Both pool as sentence-transformers or transformers would. Neither runs a model's own code.
"""

# PyTorch is an extra, and it and scikit-learn take seconds to import.
# ruff: noqa: PLC0415

import importlib.util
import re
from collections.abc import Callable, Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np
from PIL import Image

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Note
from robust_clip.data.features import tokens
from robust_clip.data.hints import NO_HINTS, Hints
from robust_clip.data.pictures.crops import Crop
from robust_clip.data.sequences import round_up
from robust_clip.models.pretrained import frozen, hub
from robust_clip.models.pretrained.checkpoint import Checkpoint
from robust_clip.models.pretrained.hub import Snapshot
from robust_clip.models.pretrained.tensors import Unsupported

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
PICTURES = "facebook/dinov2-small"
BATCH_SIZE = 32
# From the states [texts, tokens, width], in which padding is zeros, and the lengths [texts, 1].
_POOLINGS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "cls": lambda states, lengths: states[:, 0],
    "mean": lambda states, lengths: states.sum(1) / lengths,
}
_OLD_POOLINGS = {"pooling_mode_cls_token": "cls", "pooling_mode_mean_tokens": "mean"}
_INSTALL = 'pip install "robust_clip[encoders]"'


class Encoder(TypedDict):
    """What a model records of its encoder. An option that is absent is the encoder's own."""

    name: str
    revision: str
    prefix: NotRequired[str]
    max_length: NotRequired[int]
    image_size: NotRequired[int]


def for_text(texts: Sequence[str], least_share: float = 0.1) -> str:
    """The English model if the texts have enough of English's function words.

    Those of three letters or more are a quarter of English prose, and a few percent of Dutch or
    Danish. Shorter ones, such as "is", "of" and "to", are common in many languages.
    """
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    sample = " ".join(text[:500] for text in texts[:: 1 + len(texts) // 500])
    words = re.findall(r"[^\W\d_]+", sample.lower())
    english = sum(len(word) > 2 and word in ENGLISH_STOP_WORDS for word in words)
    return ENGLISH if english > least_share * len(words) else MULTILINGUAL


def identify(name: str, pictures: bool, hints: Hints = NO_HINTS) -> Encoder:
    """Fixes the revision, and the options that apply to this kind of input."""
    snapshot = hub.find(name)
    encoder = Encoder(name=snapshot.name, revision=snapshot.revision)
    if pictures:
        if hints.image_size:
            encoder["image_size"] = hints.image_size
        return encoder
    usual = tokens.usual_prefix(snapshot)
    if usual or hints.prefix:
        encoder["prefix"] = usual if hints.prefix is None else hints.prefix
    if hints.max_length:
        encoder["max_length"] = hints.max_length
    return encoder


def note_cuts(texts: Sequence[str], encoder: Encoder, notes: list[Note]) -> None:
    """Says how many of these texts are too long for the encoder."""
    try:
        _tokenizer(_snapshot(encoder), encoder)(texts, notes)
    except Unsupported:
        notes.append(f"{encoder['name']} may cut long texts. It does not say how many.")
    except InputError:
        pass  # Vectors that are all in the cache need no model. Otherwise `load` will say this.


def load(encoder: Encoder, pictures: bool) -> Callable[[list[Any]], np.ndarray]:
    """A function from a batch of texts, or of PIL images, to their vectors."""
    snapshot, what = _snapshot(encoder), "pictures" if pictures else "text"
    try:
        checkpoint = Checkpoint(snapshot)
        if pictures:
            return _pictures_in_jax(checkpoint, Crop.of(checkpoint, encoder.get("image_size")))
        return _text_in_jax(checkpoint, _tokenizer(snapshot, encoder), BATCH_SIZE)
    except Unsupported as error:
        if "image_size" in encoder:
            raise InputError(f"--image_size needs an encoder that runs in JAX. {error}") from error
        if not has_torch():
            raise InputError(f"{error} Others need an extra: {_INSTALL}") from error
    try:
        if pictures:
            return pictures_in_torch(snapshot)
        return text_in_torch(snapshot, encoder.get("max_length"), encoder.get("prefix"))
    except InputError:
        raise
    except Exception as error:  # An unsuitable model fails in many ways.
        reason = " ".join(str(error).split())
        # The end of an ImportError says what to install.
        reason = reason if isinstance(error, ImportError) else reason[:300]
        raise InputError(f"{snapshot.name} cannot encode {what}: {reason}") from error


def _snapshot(encoder: Encoder) -> Snapshot:
    return hub.find_again(encoder["name"], encoder["revision"])


def _tokenizer(snapshot: Snapshot, encoder: Encoder) -> tokens.Tokenizer:
    length = tokens.max_length(snapshot, encoder.get("max_length"))
    # An encoder that was stored with no prefix got only the prompt that its own files name.
    return tokens.Tokenizer(snapshot, length, encoder.get("prefix", tokens.own_prompt(snapshot)))


def _text_in_jax(
    checkpoint: Checkpoint, tokenizer: tokens.Tokenizer, batch_size: int
) -> Callable[[Sequence[str]], np.ndarray]:
    """A function from at most `batch_size` texts to their vectors."""
    pooling, normalizes = _sentence_modules(checkpoint.snapshot)
    network = checkpoint.network(2).clone(stop=-2)
    run = frozen.runner(network, checkpoint.params(network))

    def encode(texts: Sequence[str]) -> np.ndarray:
        ids = tokenizer(texts)
        length = min(round_up(ids.lengths.max()), ids.length)
        states = run(ids.filled_to(length)[np.arange(batch_size) % len(texts)])[: len(texts)]
        vectors = _POOLINGS[pooling](states, np.maximum(ids.lengths[:, None], 1))
        lengths = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors / lengths if normalizes else vectors

    return encode


def _pictures_in_jax(
    checkpoint: Checkpoint, crop: Crop, batch_size: int = 8
) -> Callable[[Sequence[Image.Image]], np.ndarray]:
    """A function from images to the class token's state, through the model's pooler if it has one.

    A small `batch_size` keeps the attention weights in a CPU's cache.
    """
    network = checkpoint.network(2).clone(stop=-1, pools_mean=False)
    run = frozen.runner(network, checkpoint.params(network))
    kernel, bias = (
        checkpoint.tensor(f"{checkpoint.family.body}.pooler.dense.{name}")
        for name in ("weight", "bias")
    )

    def encode(images: Sequence[Image.Image]) -> np.ndarray:
        x = crop.scaling.on_host(np.stack(list(map(crop, images))).astype(np.float64))
        batches = np.resize(np.arange(len(x)), (-(-len(x) // batch_size), batch_size))
        vectors = np.concatenate([run(x[rows]) for rows in batches])[: len(x)]
        return vectors if kernel is None else np.tanh(vectors @ kernel.T + bias)

    return encode


def _sentence_modules(snapshot: Snapshot) -> tuple[str, bool]:
    """How the model pools, and whether it then scales to unit length. By default, a plain mean."""
    modules = snapshot.read("modules.json")
    if not modules:
        return "mean", False
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds[:2] == ["Transformer", "Pooling"] and kinds[2:] in ([], ["Normalize"]):
        options = snapshot.read(f"{modules[1]['path']}/config.json")
        old = [_OLD_POOLINGS.get(k, k) for k, on in options.items() if "_mode_" in k and on]
        pooling = str(options.get("pooling_mode") or "+".join(old))
        if pooling in _POOLINGS and options.get("include_prompt", True):
            return pooling, "Normalize" in kinds
    raise Unsupported(f"{snapshot.name} pools by more than a mean or the first token.")


def has_torch() -> bool:
    return all(map(importlib.util.find_spec, ("torch", "sentence_transformers")))


def text_in_torch(
    snapshot: Snapshot, max_length: int | None, prefix: str | None
) -> Callable[[Sequence[str]], np.ndarray]:
    device = _prepare_torch(snapshot)
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(snapshot.folder), device=device, trust_remote_code=False)
    model.max_seq_length = max_length or model.max_seq_length

    def encode(texts: Sequence[str]) -> np.ndarray:
        starts = [tokens.start_of(text, model.max_seq_length or len(text)) for text in texts]
        vectors = model.encode(
            starts, prompt=prefix, batch_size=len(texts), show_progress_bar=False
        )
        return np.asarray(vectors)

    encode(["A trial."])
    return encode


def pictures_in_torch(snapshot: Snapshot) -> Callable[[Sequence[Image.Image]], np.ndarray]:
    device = _prepare_torch(snapshot)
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


def _prepare_torch(snapshot: Snapshot) -> str:
    """Fetches the weights, quietens transformers, and names the device."""
    import torch
    import transformers

    if not snapshot.fetch(["model*.safetensors", "*/model.safetensors"]):
        # transformers reads these with PyTorch's weights_only loader, which runs no code.
        snapshot.fetch(["*pytorch_model.bin"])
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
