"""The downloader, against a server on loopback."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from data import InputError
from data.sources import SOURCES, Source

CONTENT = b"sentence\tsentiment\ngood\t1\nbad\t0\n"
CHECKSUMS = (
    f"sha256:{hashlib.sha256(CONTENT).hexdigest()}",
    "git-blob:23a6b73e999e4ba087fb8a86e0738282a076a59c",
)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Yield a source with two files, a function that stops its server, and the served directory."""
    (directory := tmp_path / "served").mkdir()
    names = {"train": "a-train.csv", "dev": "a-dev.csv"}
    for name in names.values():
        (directory / name).write_bytes(CONTENT)
    monkeypatch.setenv("GPT2_DATA_CACHE", str(tmp_path / "cache"))
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def stop_server():
        server.shutdown()
        server.server_close()

    base_url = f"http://127.0.0.1:{server.server_port}/"
    yield Source(names, base_url, CHECKSUMS), stop_server, directory
    stop_server()


def test_download_uses_cache_when_offline(served):
    source, stop_server, _ = served
    paths = source.download(skip=set())
    stop_server()
    assert source.download(skip=set()) == paths
    assert [path.read_bytes() for path in paths.values()] == [CONTENT, CONTENT]


def test_default_run_downloads_its_data_set(served, create_task, monkeypatch):
    monkeypatch.setitem(SOURCES, "sst", served[0])
    assert create_task("sentiment", demo=False).data.files["train"].read_bytes() == CONTENT


@pytest.mark.parametrize(("split", "skipped"), [("train", "dev"), ("dev", "train")])
def test_download_discards_file_with_wrong_sha256_or_blob_id(served, tmp_path, split, skipped):
    source, _, directory = served
    (directory / f"a-{split}.csv").write_bytes(CONTENT[:-3])
    with pytest.raises(InputError, match=f"a-{split}.csv.*damaged"):
        source.download(skip={skipped})
    assert not list((tmp_path / "cache").iterdir())


def test_download_replaces_damaged_cache_file(served):
    path = served[0].download(skip={"train"})["dev"]
    path.write_bytes(b"damaged")
    assert served[0].download(skip={"train"})["dev"].read_bytes() == CONTENT


def test_download_error_names_files_and_data_dir_option(served):
    source, stop_server, _ = served
    stop_server()
    with pytest.raises(InputError, match="a-train.csv, a-dev.csv.*--data-dir"):
        source.download(skip=set())


def test_directory_does_not_mix_course_and_glue_splits(tmp_path):
    for name in ("quora-train.csv", "validation-00000-of-00001.parquet", "sst-train-trees.txt.gz"):
        (tmp_path / name).touch()
    assert list(SOURCES["qqp"].find_in_directory(tmp_path)) == ["train"]
    assert list(SOURCES["glue-qqp"].find_in_directory(tmp_path)) == ["dev"]
    assert (
        SOURCES["sst-phrases"].find_in_directory(tmp_path)["train"].name == "sst-train-trees.txt.gz"
    )
