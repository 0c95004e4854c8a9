"""Downloads, from a hub that each test starts on loopback."""

import hashlib
import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_url
from huggingface_hub.utils import _http

from gpt2 import GPT2, ModelError, Tokenizer
from gpt2.pretrained import resolve_model_directory

REPOSITORY = "someone/model"
COMMIT = "c" * 40


class HubHandler(BaseHTTPRequestHandler):
    """Serves `server.directory`. `server.faults` lists the failures of a path's next requests."""

    def do_GET(self):
        self.server.requests.append(self.path)
        name = "listing" if self.path.startswith("/api/") else self.path.rpartition("/")[2]
        faults = self.server.faults.get(name)
        if faults:
            fault = faults.pop(0)
            if fault == "stall":
                self.server.stopped.wait(30)
            else:
                self.send_error(fault)
        elif REPOSITORY not in self.path:
            self.send_error(404)
        elif name == "listing":
            files = [{"rfilename": path.name} for path in self.server.directory.iterdir()]
            self.send_content(json.dumps({"siblings": files}).encode())
        else:
            self.send_content((self.server.directory / name).read_bytes())

    do_HEAD = do_GET

    def send_content(self, content):
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny_model_path, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.directory = shutil.copytree(tiny_model_path, tmp_path / "repository")
    (server.directory / "tokenizer_config.json").write_text("{}", encoding="utf-8")
    server.requests = []
    server.faults = {}
    server.stopped = threading.Event()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": url_template,
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_ETAG_TIMEOUT": 1,
        "HF_HUB_DOWNLOAD_TIMEOUT": 1,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # The library waits up to 8 seconds between retries.
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    assert hf_hub_url(REPOSITORY, "config.json").startswith(endpoint)

    _http.close_session()  # a new client reads no_proxy
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.stopped.set()
    server.shutdown()
    server.server_close()
    _http.close_session()


def test_model_is_downloaded_once_without_progress_bars(hub, model, capsys):
    downloaded = GPT2.from_pretrained(REPOSITORY)
    assert downloaded.token_embedding.weight.equal(model.token_embedding.weight)
    output = capsys.readouterr().err
    assert f"Downloading {REPOSITORY}" in output
    assert "\r" not in output

    hub.requests.clear()
    assert len(Tokenizer.from_pretrained(REPOSITORY)) == 1201
    assert hub.requests == []


@pytest.mark.parametrize("fault", [503, "stall"])
@pytest.mark.parametrize("name", ["config.json", "listing", "model.safetensors"])
def test_failed_request_is_retried(hub, name, fault):
    hub.faults[name] = [fault]
    start_time = time.monotonic()
    directory = resolve_model_directory(REPOSITORY)
    assert time.monotonic() - start_time < 20  # a stalled request ends by itself after 30 seconds
    assert hub.faults[name] == []
    expected = (hub.directory / "model.safetensors").read_bytes()
    assert (directory / "model.safetensors").read_bytes() == expected


def test_lasting_outage_is_one_error_and_the_next_run_completes_the_download(hub):
    hub.faults["tokenizer_config.json"] = [503] * 100
    with pytest.raises(ModelError, match="could not be downloaded.*503"):
        resolve_model_directory(REPOSITORY)
    hub.faults.clear()
    assert (resolve_model_directory(REPOSITORY) / "tokenizer_config.json").is_file()


def test_cache_without_an_optional_file_loads_offline(hub, monkeypatch):
    directory = resolve_model_directory(REPOSITORY)
    (directory / "tokenizer_config.json").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve_model_directory(REPOSITORY) == directory


def test_cache_without_a_tokenizer_is_completed(hub):
    (resolve_model_directory(REPOSITORY) / "merges.txt").unlink()
    assert (resolve_model_directory(REPOSITORY) / "merges.txt").is_file()


def test_cache_without_one_shard_is_completed(hub):
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    (hub.directory / "model.safetensors").rename(hub.directory / shards[0])
    (hub.directory / shards[1]).write_bytes(b"second shard")
    (resolve_model_directory(REPOSITORY) / shards[1]).unlink()
    assert (resolve_model_directory(REPOSITORY) / shards[1]).read_bytes() == b"second shard"


def test_directory_without_a_model_does_not_hide_a_hub_name(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("gpt2.pretrained.HUB_NAMES", {"gpt2": REPOSITORY})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpt2").mkdir()
    assert resolve_model_directory("gpt2").name == COMMIT


def test_pickled_weights_are_not_downloaded(hub):
    (hub.directory / "model.safetensors").rename(hub.directory / "pytorch_model.bin")
    with pytest.raises(ModelError, match="pickled weights"):
        resolve_model_directory(REPOSITORY)
    assert not any("pytorch_model" in path for path in hub.requests)


def test_unknown_repository_is_refused(hub):
    with pytest.raises(ModelError, match="someone/other: no such directory"):
        resolve_model_directory("someone/other")
