"""Runs a frozen pretrained encoder of text or pictures: in JAX if it can, or else in PyTorch.

Both pool as sentence-transformers or transformers would. Neither runs a model's own code.
"""

# PyTorch is an extra, and it and scikit-learn take seconds to import.
# ruff: noqa: PLC0415

import dataclasses
import importlib.util
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from robust_clip._src.errors import InputError
from robust_clip._src.notes import Note
from robust_clip.data.features import tokens
from robust_clip.data.features.scaling import Scaling
from robust_clip.data.pictures.crops import Crop
from robust_clip.data.reading import DEFAULT_READING, Reading
from robust_clip.data.sequences import Sequences, round_up
from robust_clip.models.pretrained import frozen, hub
from robust_clip.models.pretrained.block import ACTIVATIONS
from robust_clip.models.pretrained.checkpoint import Checkpoint
from robust_clip.models.pretrained.hub import Snapshot
from robust_clip.models.pretrained.tensors import Unsupported, only_pickles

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
# From some row numbers, or from some images, to their vectors.
OfRows = Callable[[Sequence[int]], np.ndarray]
OfImages = Callable[[Sequence[Image.Image]], np.ndarray]
_Encode = TypeVar("_Encode")


@dataclasses.dataclass(frozen=True)
class Encoder:
    """A model, and how it reads its inputs. An option that is None is the model's own.

    Attributes:
      apart: True if each column of text gets a vector. Otherwise the columns are joined.
    """

    model: hub.Pinned
    prefix: str | None = None
    max_length: int | None = None
    image_size: int | None = None
    apart: bool | None = None

    def to_json(self) -> dict[str, str | int]:
        options = {k: v for k, v in vars(self).items() if k != "model" and v is not None}
        return self.model.to_json() | options

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Encoder":
        options = {field.name: stored.get(field.name) for field in dataclasses.fields(Encoder)[1:]}
        return Encoder(hub.Pinned.from_json(stored), **options)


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


def identify(name: str, pictures: bool, reading: Reading = DEFAULT_READING) -> Encoder:
    """Fixes the revision, and the options that apply to this kind of input."""
    snapshot = hub.find(name)
    model = hub.Pinned.of(snapshot)
    if pictures:
        return Encoder(model, image_size=reading.image_size)
    usual, prefix = tokens.usual_prefix(snapshot), None
    if usual or reading.prefix:
        prefix = usual if reading.prefix is None else reading.prefix
    return Encoder(model, prefix, reading.max_length)


def tokenise(texts: Sequence[str], encoder: Encoder, notes: list[Note]) -> Sequences | None:
    """The ids, if the model's tokeniser can be had. `notes` is told how many texts are cut."""
    try:
        return _tokenizer(encoder)(texts, notes)
    except Unsupported:
        notes.append(f"{encoder.model.name} may cut long texts. It does not say how many.")
    except InputError:
        pass  # Vectors that are all in the cache need no model. Otherwise `of_text` will say this.
    return None


def of_text(encoder: Encoder, texts: Sequence[str], ids: Sequences | None) -> OfRows:
    """Loads the model, to encode up to BATCH_SIZE of these texts at a time, with these ids."""
    snapshot = encoder.model.snapshot
    # transformers never fetches these, so a cache that it filled looks like a model without them.
    snapshot.require(["modules.json"])
    if modules := snapshot.read("modules.json"):
        poolings = [f"{m['path']}/config.json" for m in modules if m["type"].endswith("Pooling")]
        snapshot.require(
            ["sentence_bert_config.json", "config_sentence_transformers.json", *poolings]
        )

    def in_jax() -> OfRows:
        return _text_in_jax(Checkpoint(snapshot), ids or _tokenizer(encoder)(texts))

    return _in_either(encoder, "text", in_jax, lambda: text_in_torch(encoder, texts))


def of_pictures(encoder: Encoder) -> OfImages:
    """Loads the model."""
    snapshot = encoder.model.snapshot

    def in_jax() -> OfImages:
        checkpoint = Checkpoint(snapshot)
        return _pictures_in_jax(checkpoint, Crop.of(checkpoint, encoder.image_size))

    return _in_either(encoder, "pictures", in_jax, lambda: pictures_in_torch(snapshot))


def _in_either(
    encoder: Encoder, what: str, in_jax: Callable[[], _Encode], in_torch: Callable[[], _Encode]
) -> _Encode:
    try:
        return in_jax()
    except Unsupported as error:
        if encoder.image_size:
            raise InputError(f"--image_size needs an encoder that runs in JAX. {error}") from error
        if not has_torch():
            raise InputError(f"{error} Others need an extra: {_INSTALL}") from error
    try:
        return in_torch()
    except InputError:
        raise
    except Exception as error:  # An unsuitable model fails in many ways.
        reason = " ".join(str(error).split())
        # The end of an ImportError says what to install.
        reason = reason if isinstance(error, ImportError) else reason[:300]
        raise InputError(f"{encoder.model.name} cannot encode {what}: {reason}") from error


def _tokenizer(encoder: Encoder) -> tokens.Tokenizer:
    snapshot = encoder.model.snapshot
    prefix = tokens.own_prompt(snapshot) if encoder.prefix is None else encoder.prefix
    return tokens.Tokenizer(snapshot, tokens.max_length(snapshot, encoder.max_length), prefix)


def _text_in_jax(checkpoint: Checkpoint, ids: Sequences) -> OfRows:
    pooling, normalizes = _sentence_modules(checkpoint.snapshot)
    network = checkpoint.network(2).clone(stop=-2)
    run = frozen.runner(network, checkpoint.params(network))

    def encode(rows: Sequence[int]) -> np.ndarray:
        lengths = ids.lengths[list(rows)]
        filled = ids.filled_to(min(round_up(lengths.max()), ids.length))
        states = run(filled[np.resize(rows, BATCH_SIZE)])[: len(rows)]
        vectors = _POOLINGS[pooling](states, np.maximum(lengths[:, None], 1))
        norms = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors / norms if normalizes else vectors

    return encode


def _pictures_in_jax(checkpoint: Checkpoint, crop: Crop, batch_size: int = 8) -> OfImages:
    """The class token's state, through the model's pooler if it has one.

    A small `batch_size` keeps the attention weights in a CPU's cache.
    """
    network = checkpoint.network(2).clone(stop=-1, pools_mean=False)
    run = frozen.runner(network, checkpoint.params(network))
    scaling = Scaling.of_crop(crop)
    kernel, bias = (
        checkpoint.tensor(f"{checkpoint.family.body}.pooler.dense.{name}")
        for name in ("weight", "bias")
    )
    named = checkpoint.config.get("pooler_act", "tanh")
    activation: Callable[[Any], Any] = np.tanh
    if kernel is not None and named != "tanh" and checkpoint.snapshot.as_transformers:
        if named not in ACTIVATIONS:
            raise Unsupported(f"The pooler of {checkpoint.snapshot.name} ends with {named}.")
        activation = ACTIVATIONS[named]

    def encode(images: Sequence[Image.Image]) -> np.ndarray:
        x = scaling.on_host(np.stack(list(map(crop, images))).astype(np.float64))
        batches = np.resize(np.arange(len(x)), (-(-len(x) // batch_size), batch_size))
        vectors = np.concatenate([run(x[rows]) for rows in batches])[: len(x)]
        return vectors if kernel is None else np.asarray(activation(vectors @ kernel.T + bias))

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


def text_in_torch(encoder: Encoder, texts: Sequence[str]) -> OfRows:
    snapshot = encoder.model.snapshot
    device = _prepare_torch(snapshot)
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(
        str(snapshot.folder),
        device=device,
        trust_remote_code=False,
        model_kwargs={"use_safetensors": True},
    )
    model.max_seq_length = encoder.max_length or model.max_seq_length
    left = getattr(model.tokenizer, "truncation_side", None) == "left"

    def encode(batch: list[str]) -> np.ndarray:
        parts = [tokens.enough_of(text, model.max_seq_length or len(text), left) for text in batch]
        vectors = model.encode(
            parts, prompt=encoder.prefix, batch_size=len(batch), show_progress_bar=False
        )
        return np.asarray(vectors)

    encode(["A trial."])
    return lambda rows: encode([texts[row] for row in rows])


def pictures_in_torch(snapshot: Snapshot) -> OfImages:
    device = _prepare_torch(snapshot)
    import torch
    from transformers import AutoModel
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    model, loading = AutoModel.from_pretrained(
        snapshot.folder, trust_remote_code=False, use_safetensors=True, output_loading_info=True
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
    sound = {
        file.parent for file in [*snapshot.weights(), *snapshot.fetch(["*/model.safetensors"])]
    }
    # sentence-transformers would fall back on a pickle for any of its modules, such as 2_Dense.
    pickled = {file.parent for file in snapshot.folder.rglob("pytorch_model*.bin")}
    if not sound or pickled - sound:
        raise only_pickles(snapshot)
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
