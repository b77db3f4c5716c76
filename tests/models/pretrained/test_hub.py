import http.server
import json
import shutil
import threading

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants

from robust_clip._src.errors import InputError
from robust_clip.data.features import embedding, encoders
from robust_clip.models.pretrained import hub
from tests import tiny_models as tiny

COMMIT = "0" * 40


@pytest.fixture
def refusing_hub(monkeypatch, tmp_path):
    """A loopback hub that answers `some/CODE` with that error code, as the real one words it.

    It gives a list. While that holds statuses, they are the answers; 200 is for an empty model.
    """
    statuses = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status = statuses.pop(0) if statuses else 401
            found = [] if "/tree/" in self.path else {"id": "some/model", "sha": COMMIT}
            body = json.dumps(found).encode() if status == 200 else b""
            self.send_response(status)
            if status == 401:
                self.send_header("X-Error-Code", self.path.split("/")[4])
            self.send_header("Retry-After", "0")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        thread = threading.Thread(target=httpd.serve_forever, args=(0.01,))
        thread.start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{httpd.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield statuses
        httpd.shutdown()
        thread.join()


@pytest.mark.parametrize(
    "name, message",
    [
        ("some/GatedRepo", "is gated.*hf auth login"),
        ("some/RepoNotFound", "no such model"),
        ("not a/model/name", "no such model"),
        ("./absent", "no folder ./absent"),
    ],
)
def test_a_model_that_cannot_be_had_gets_one_message(refusing_hub, name, message):
    with pytest.raises(InputError, match=message):
        hub.find(name)


def test_a_busy_hub_is_asked_again(refusing_hub):
    refusing_hub += [429, 503, 200, 200]
    assert hub.find("some/model").revision == COMMIT


@pytest.mark.parametrize(
    "statuses, message",
    [([429] * 5, "limiting your requests"), ([503] * 5, "unavailable"), ([403], "forbidden")],
)
def test_a_refusal_is_not_blamed_on_the_name(refusing_hub, statuses, message):
    refusing_hub += statuses
    with pytest.raises(InputError, match=message):
        hub.find("some/model")
    assert not refusing_hub


def test_a_bad_token_is_named(refusing_hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    with pytest.raises(InputError, match="refused your token"):
        hub.find("some/model")


def test_a_cache_that_transformers_filled_is_not_taken_for_a_whole_encoder(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cached = tmp_path / "models--some--model"
    shutil.copytree(tiny.FOLDER / "roberta", cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(COMMIT)
    tiny.checkpoint("some/model").check()  # It can be fine-tuned.
    encoder = encoders.identify("some/model", pictures=False)
    with pytest.raises(InputError, match=r"may be incomplete: it has no modules\.json"):
        embedding.of_texts(["bank"], encoder, [])
    # This is how the cache records that the hub has no such file.
    (cached / ".no_exist" / COMMIT).mkdir(parents=True)
    (cached / ".no_exist" / COMMIT / "modules.json").touch()
    assert embedding.of_texts(["bank"], encoder, []).shape == (1, 16)


def test_a_folders_hash_covers_what_is_loaded_and_nothing_else(tmp_path):
    folder = tiny.copy("bert", tmp_path)
    (folder / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}]')

    def after_writing(name):
        before = hub.find(str(folder)).revision
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
        return hub.find(str(folder)).revision != before

    unrelated = ["notes.txt", "results.json", "training_args.bin", "checkpoint-5/model.safetensors"]
    assert not any(map(after_writing, unrelated))
    assert all(map(after_writing, ["1_Pooling/config.json", "added_tokens.json", "tokenizer.json"]))


def test_the_index_says_which_shards_are_the_models(tmp_path):
    folder, name = tiny.copy("bert", tmp_path), "bert.pooler.dense.bias"
    arrays = safetensors.numpy.load_file(folder / "model.safetensors")
    own = (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    stale = {name: arrays[name] + 1}
    safetensors.numpy.save_file(stale, folder / "model-00002-of-00002.safetensors")
    with pytest.raises(InputError, match="shards of several models"):
        tiny.checkpoint(folder)
    index = {"weight_map": dict.fromkeys(arrays, own.name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    np.testing.assert_array_equal(tiny.checkpoint(folder).tensor(name), arrays[name])
    own.unlink()
    with pytest.raises(InputError, match=f"lacks {own.name}"):
        tiny.checkpoint(folder)


def test_weights_that_need_more_than_loading_are_refused(tmp_path):
    folder = tiny.copy("bert", tmp_path, quantization_config={"load_in_8bit": True})
    with pytest.raises(InputError, match="quantised"):
        tiny.checkpoint(folder).check()
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="has an adapter"):
        tiny.checkpoint(folder).check()


def test_without_a_network_it_says_how_to_work_offline(refusing_hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"Could not download.*name a folder"):
        hub.find("some/model")


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(hub, "installed", lambda: False)
    with pytest.raises(InputError, match=r"robust_clip\[pretrained\]"):
        hub.find("some/model")


def test_a_folder_must_stay_as_it_was(tmp_path):
    first = hub.find(str(tiny.copy("bert", tmp_path)))
    assert hub.find_again(first.name, first.revision) == first
    (first.folder / "config.json").write_text("{}")
    with pytest.raises(InputError, match="gone or changed"):
        hub.find_again(first.name, first.revision)
