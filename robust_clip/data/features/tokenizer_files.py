"""Builds a model's tokeniser from its files as transformers 5 does, and writes one for it.

transformers takes tokenizer.json whole only for a model that names its generic class. One such as
BertTokenizer takes just the vocabulary from it, and the rest from tokenizer_config.json.
"""

# The library is an extra.
# ruff: noqa: PLC0415

import base64
import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from robust_clip._src.errors import InputError, listing
from robust_clip.models.pretrained.hub import Snapshot
from robust_clip.models.pretrained.tensors import Unsupported

if TYPE_CHECKING:
    import tokenizers
    from tokenizers.processors import PostProcessor

# The contents of a JSON file.
_Json = dict[str, Any]
# The text and the id of each special token, by its role.
_Markers = Mapping[str, tuple[str, int]]
# In the order in which transformers adds those that a vocabulary lacks.
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_BERT_TOKENS = {role: f"[{role[:-6].upper()}]" for role in _ROLES[2:]}
_ROBERTA_TOKENS = dict(
    zip(_ROLES, ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"), strict=True)
)
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclasses.dataclass(frozen=True)
class ModelTokenizer:
    """A tokeniser, and what transformers keeps beside it.

    Attributes:
      backend: It neither pads nor cuts.
      special: The special tokens by their roles, such as `pad_token`.
      cuts_left: Whether a long text loses its start, and not its end.
      marks_segments: Whether the model is told which text of a pair each token is from.
    """

    backend: "tokenizers.Tokenizer"
    special: Mapping[str, str]
    cuts_left: bool = False
    marks_segments: bool = False

    def room(self, max_length: int, texts: int) -> int:
        """How many tokens the markers leave for one text, or for two."""
        markers = self.backend.num_special_tokens_to_add(texts == 2)
        if max_length < markers + texts:
            raise InputError(
                f"--max_length={max_length} leaves no room beside the model's {markers} markers."
            )
        return int(max_length - markers)

    def as_config(self) -> dict[str, object]:
        """A tokenizer_config.json under which transformers takes `backend` as it is."""
        segments = ["token_type_ids"] if self.marks_segments else []
        return {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **self.special,
            "truncation_side": "left" if self.cuts_left else "right",
            "split_special_tokens": self.backend.encode_special_tokens,
            "model_input_names": ["input_ids", *segments, "attention_mask"],
        }


@dataclasses.dataclass(frozen=True)
class _Class:
    """One of transformers' classes of tokeniser.

    Attributes:
      build: From the snapshot, its tokenizer.json and the options, to a tokeniser.
      markers: From the options and the special tokens, to what puts markers around texts.
      defaults: The options where the files are silent.
      bare_files: Those that can stand in for tokenizer.json.
    """

    build: Callable[[Snapshot, _Json, _Json], "tokenizers.Tokenizer"]
    markers: Callable[[_Json, _Markers], "PostProcessor"] | None = None
    defaults: Mapping[str, object] = dataclasses.field(default_factory=dict)
    bare_files: tuple[str, ...] = ()


def load(snapshot: Snapshot) -> ModelTokenizer:
    try:
        found = _as_transformers(snapshot) if snapshot.as_transformers else _as_saved(snapshot)
    except InputError:
        raise
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(f"The tokeniser of {snapshot.name} cannot be read: {error}.") from error
    found.backend.no_padding()
    found.backend.no_truncation()
    return found


def _as_transformers(snapshot: Snapshot) -> ModelTokenizer:
    name, whole = _class_name(snapshot), snapshot.read("tokenizer.json")
    if name not in _CLASSES:
        raise Unsupported(
            f"{snapshot.name} tokenises with {name}, and those that run here are "
            f"{listing(_CLASSES, len(_CLASSES))}. If its tokenizer.json is all that it needs, name "
            "a copy whose tokenizer_config.json has the tokenizer_class TokenizersBackend."
        )
    kind = _CLASSES[name]
    if not whole and not _has(snapshot, kind.bare_files):
        raise _no_tokenizer(snapshot)
    options = {**kind.defaults, **_options(snapshot)}
    backend = kind.build(snapshot, whole, options)
    _add_tokens(backend, snapshot, whole, options)
    special = _special(backend, options)
    if kind.markers:
        ids = {role: (text, backend.token_to_id(text) or 0) for role, text in special.items()}
        backend.post_processor = kind.markers(options, ids)
    backend.encode_special_tokens = bool(options.get("split_special_tokens"))
    side = options.get("truncation_side") or (whole.get("truncation") or {}).get("direction", "")
    has_segments = snapshot.read("config.json").get("type_vocab_size", 2) > 1
    marks_segments = has_segments and "token_type_ids" in options.get("model_input_names", ())
    return ModelTokenizer(backend, special, side.lower() == "left", marks_segments)


def _as_saved(snapshot: Snapshot) -> ModelTokenizer:
    """tokenizer.json alone, or failing that a bare vocabulary of word pieces."""
    import tokenizers

    options = _options(snapshot)
    name = options.get("tokenizer_class", "BertTokenizer")
    if _has(snapshot, ("tokenizer.json",)):
        backend = _whole(snapshot, {}, options)
    elif _has(snapshot, _BERT.bare_files) and name.removesuffix("Fast") in _WORD_PIECES:
        pieces = tokenizers.BertWordPieceTokenizer(
            str(snapshot.folder / "vocab.txt"),
            lowercase=options.get("do_lower_case", True),
            strip_accents=options.get("strip_accents"),
            handle_chinese_chars=options.get("tokenize_chinese_chars", True),
        )
        backend = tokenizers.Tokenizer.from_str(pieces.to_str())
    else:
        raise _no_tokenizer(snapshot)
    special = _special(backend, _ROBERTA_TOKENS) | _special(backend, _BERT_TOKENS)
    return ModelTokenizer(backend, special | _special(backend, options))


def _has(snapshot: Snapshot, files: tuple[str, ...]) -> bool:
    return bool(files) and all((snapshot.folder / file).is_file() for file in files)


def _no_tokenizer(snapshot: Snapshot) -> Unsupported:
    return Unsupported(
        f"{snapshot.name} has no tokenizer.json. Save its tokeniser beside its weights, with "
        "transformers' AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
    )


def _class_name(snapshot: Snapshot) -> str:
    config = snapshot.read("config.json")
    usual = _USUAL.get(str(config.get("model_type")))
    named = snapshot.read("tokenizer_config.json").get("tokenizer_class")
    name = str(named or config.get("tokenizer_class") or usual).removesuffix("Fast")
    # PyTorch runs a model of any other type, and our tokens only count the texts that it cuts.
    return name if usual or name in _CLASSES else "TokenizersBackend"


def _options(snapshot: Snapshot) -> _Json:
    """Files from before transformers 4.34 keep the special tokens apart."""
    options: _Json = snapshot.read("tokenizer_config.json")
    if "added_tokens_decoder" in options:
        return options
    return {**options, **snapshot.read("special_tokens_map.json")}


def _content(token: str | _Json) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _special(backend: "tokenizers.Tokenizer", options: _Json) -> dict[str, str]:
    named = {role: _content(options[role]) for role in _ROLES if options.get(role)}
    return {role: text for role, text in named.items() if backend.token_to_id(text) is not None}


def _add_tokens(
    backend: "tokenizers.Tokenizer", snapshot: Snapshot, whole: _Json, options: _Json
) -> None:
    """Adds the tokens that are never split: those that the files number, then the special ones."""
    import tokenizers

    extra = options.get("extra_special_tokens") or options.get("additional_special_tokens") or []
    roles = [*_ROLES, *(key for key in options if key.endswith("_token") and key not in _ROLES)]
    named = [options[role] for role in roles if isinstance(options.get(role), str | dict)]
    special = [*named, *(extra.values() if isinstance(extra, dict) else extra)]
    if "added_tokens_decoder" in options:
        numbered = {int(index): token for index, token in options["added_tokens_decoder"].items()}
    else:
        numbered = {}
        for text, index in snapshot.read("added_tokens.json").items():
            is_special = text in map(_content, special)
            numbered[index] = {"content": text, "normalized": not is_special, "special": is_special}
        numbered |= {token["id"]: token for token in whole.get("added_tokens", ())}
    added = {token["content"]: token for _, token in sorted(numbered.items())}
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for token in special:
        if _content(token) not in known:
            flags = {} if isinstance(token, str) else token
            added.setdefault(_content(token), {**flags, "special": True})
    for text in set(map(_content, named)) & set(added):
        added[text] = {**added[text], "special": True}
    backend.add_tokens(
        [
            tokenizers.AddedToken(text, **{flag: token[flag] for flag in _FLAGS if flag in token})
            for text, token in added.items()
        ]
    )


def _whole(snapshot: Snapshot, whole: _Json, options: _Json) -> "tokenizers.Tokenizer":
    import tokenizers

    return tokenizers.Tokenizer.from_file(str(snapshot.folder / "tokenizer.json"))


def _word_pieces(snapshot: Snapshot, whole: _Json, options: _Json) -> "tokenizers.Tokenizer":
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

    if whole:
        vocabulary = whole["model"]["vocab"]
    else:
        vocabulary = models.WordPiece.read_file(str(snapshot.folder / "vocab.txt"))
    if isinstance(vocabulary, list):  # Each token with its score.
        vocabulary = {token: index for index, (token, _) in enumerate(vocabulary)}
    made = Tokenizer(models.WordPiece(vocabulary, unk_token=_content(options["unk_token"])))
    made.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=options.get("tokenize_chinese_chars", True),
        strip_accents=options.get("strip_accents"),
        lowercase=options.get("do_lower_case", True),
    )
    made.pre_tokenizer, made.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return made


def _byte_pairs(snapshot: Snapshot, whole: _Json, options: _Json) -> "tokenizers.Tokenizer":
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    if whole:
        vocabulary, stored = whole["model"]["vocab"], whole["model"].get("merges", ())
        pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in stored)
        merges = [(first, second) for first, second in pairs]
    else:
        files = (str(snapshot.folder / file) for file in _ROBERTA.bare_files)
        vocabulary, merges = models.BPE.read_file(*files)
    made = Tokenizer(models.BPE(vocabulary, merges))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=options["add_prefix_space"])
    made.decoder = decoders.ByteLevel()
    return made


def _unigrams(snapshot: Snapshot, whole: _Json, options: _Json) -> "tokenizers.Tokenizer":
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

    made = Tokenizer(models.Unigram(list(map(tuple, whole["model"]["vocab"])), unk_id=3))
    normalizer = whole.get("normalizer") or {}
    for step in normalizer.get("normalizers", [normalizer]):
        if table := step.get("precompiled_charsmap"):
            made.normalizer = normalizers.Precompiled(base64.b64decode(table))
    scheme = "always" if options.get("add_prefix_space", True) else "never"
    made.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    made.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return made


def _bert_markers(options: _Json, tokens: _Markers) -> "PostProcessor":
    from tokenizers import processors

    return processors.BertProcessing(tokens["sep_token"], tokens["cls_token"])


def _roberta_markers(options: _Json, tokens: _Markers) -> "PostProcessor":
    from tokenizers import processors

    trims, spaced = options.get("trim_offsets", True), options["add_prefix_space"]
    return processors.RobertaProcessing(tokens["sep_token"], tokens["cls_token"], trims, spaced)


def _xlm_markers(options: _Json, tokens: _Markers) -> "PostProcessor":
    from tokenizers import processors

    return processors.RobertaProcessing(tokens["eos_token"], tokens["bos_token"], False, False)


_DISTILBERT = _Class(_word_pieces, _bert_markers, _BERT_TOKENS, ("vocab.txt",))
_BERT = dataclasses.replace(
    _DISTILBERT, defaults={**_BERT_TOKENS, "model_input_names": ["token_type_ids"]}
)
_ROBERTA = _Class(
    _byte_pairs,
    _roberta_markers,
    {**_ROBERTA_TOKENS, "add_prefix_space": False},
    ("vocab.json", "merges.txt"),
)
_WORD_PIECES = {"BertTokenizer": _BERT, "DistilBertTokenizer": _DISTILBERT}
# By transformers' names, without any "Fast".
_CLASSES = _WORD_PIECES | {
    "RobertaTokenizer": _ROBERTA,
    "XLMRobertaTokenizer": _Class(_unigrams, _xlm_markers, _ROBERTA_TOKENS),
    "PreTrainedTokenizer": _Class(_whole),
    "TokenizersBackend": _Class(_whole),
}
# By the `model_type` of a model whose files name no class.
_USUAL = {
    "bert": "BertTokenizer",
    "distilbert": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
