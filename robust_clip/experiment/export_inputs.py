"""The part of an export that prepares a model's inputs: its tokeniser or image processor."""

import json
import pathlib

from robust_clip.data.features import tokenizer_files
from robust_clip.data.features.model_inputs import CropFeaturiser, ModelInputs, TokenFeaturiser
from robust_clip.data.features.words import WordFeaturiser, tokenizer_of
from robust_clip.models.pretrained.hub import Snapshot
from robust_clip.models.pretrained.transformer import Config


def write(folder: pathlib.Path, snapshot: Snapshot, inputs: ModelInputs | WordFeaturiser) -> None:
    if isinstance(inputs, CropFeaturiser):
        write_json(folder / "preprocessor_config.json", inputs.crop.as_preprocessor())
        return
    assert isinstance(inputs, TokenFeaturiser | WordFeaturiser)
    found = (tokenizer_of if inputs.window else tokenizer_files.load)(snapshot)
    found.backend.save(str(folder / "tokenizer.json"), pretty=False)
    options = found.as_config() | {"model_max_length": inputs.max_length}
    write_json(folder / "tokenizer_config.json", options)


def left_to_the_caller(snapshot: Snapshot, inputs: ModelInputs | WordFeaturiser) -> list[str]:
    if isinstance(inputs, WordFeaturiser):
        return [
            "Give the tokeniser lists of words, with is_split_into_words=True, and read each "
            f"word's label at its first piece. Divide any of over {inputs.max_length} pieces."
        ]
    notes, is_pair = [], isinstance(inputs, TokenFeaturiser) and inputs.pair
    if isinstance(inputs, TokenFeaturiser) and inputs.prefix:
        where = "the first text of each pair" if is_pair else "each text"
        notes.append(f"Put {inputs.prefix!r} before {where}, as the training did.")
    if snapshot.read("sentence_bert_config.json").get("do_lower_case"):
        notes.append("Give it texts in lower case, as the training did.")
    names = [column.name for column in inputs.columns]
    if is_pair:
        notes.append(f"Give the tokeniser {names[0]} as `text`, and {names[1]} as `text_pair`.")
    elif len(names) > 1:
        notes.append(
            f"Join the columns {', '.join(names)} into one text, with a line break between them."
        )
    if isinstance(inputs, CropFeaturiser) and inputs.on_white:
        notes.append("Put any transparent picture on white, as the training did.")
    if inputs.deep:
        low, high = inputs.deep
        notes.append(f"Scale pictures of over 8 bits so that {low:g} is black and {high:g} white.")
    return notes


def write_json(path: pathlib.Path, content: Config) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
