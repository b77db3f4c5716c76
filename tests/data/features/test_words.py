"""Words as a pretrained model's pieces, in windows."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from robust_clip.data import sources
from robust_clip.data.features import pipeline, tokenizer_files, words
from robust_clip.data.reading import Reading
from tests import tiny_models as tiny


def featurised(sentences, labels, family="bert", max_length=None):
    raw = sources.read((sentences, labels), target="tokens")
    name = str(tiny.FOLDER / family)
    return pipeline.featurise(raw, Reading(max_length=max_length), pretrained=name)


def test_a_label_goes_to_its_words_first_piece_and_a_word_with_no_piece_gets_one():
    dataset = featurised([["goals", "\u200b", "of", "banks"]], [["B-A", "O", "", "B-A"]])
    tokenizer = tokenizer_files.load(dataset.featuriser.model.snapshot).backend
    pieces = list(map(tokenizer.id_to_token, dataset.train.features(slice(None))[0]))
    assert pieces == ["<s>", "goal", "##s", "<unk>", "of", "bank", "##s", "</s>"]
    assert dataset.train.labels.tolist() == [[-1, 0, -1, 1, -1, 0, -1, -1]]


@hypothesis.given(st.integers(1, 300), st.integers(3, 70), st.integers(0, 99))
def test_windows_label_every_word_once_in_order_and_with_context(count, length, seed):
    of_word = np.r_[-1, np.random.RandomState(seed).randint(2, size=count).cumsum(), -1]
    places, firsts = words._in_windows(np.arange(count + 2), of_word, length)
    assert places[firsts].tolist() == np.unique(of_word, return_index=True)[1][1:].tolist()
    context = (length - 2) // 8
    for start in range(0, len(places), length):
        window, labelled = places[start : start + length], firsts[start : start + length]
        assert (window[0], window[-1]) == (0, count + 1) and (np.diff(window[1:-1]) == 1).all()
        for place in window[labelled]:
            assert window[1] <= max(1, place - context) and window[-2] >= min(
                count, place + context
            )


@pytest.mark.parametrize("family", tiny.OF_TEXT)
def test_a_long_sentence_keeps_all_its_labels(family):
    labels = np.random.RandomState(0).choice(["O", "B-A"], 90).tolist()
    dataset = featurised([["the", "goals", "tax"] * 30], [labels], family, max_length=12)
    (found,) = dataset.train.labels
    assert [dataset.classes[k] for k in found[found >= 0]] == labels
