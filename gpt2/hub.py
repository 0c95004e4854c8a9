"""Find a model in the Hugging Face cache, or download it from the hub."""

import re
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from gpt2.config import ModelError
from gpt2.progress import get_progress_class

WEIGHT_FILES = "model*.safetensors"
# In the order of download. The weights come last, so a cache that has them has all the others.
FILE_PATTERNS = [
    "added_tokens.json",
    "chat_template.jinja",
    "tokenizer_config.json",
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    WEIGHT_FILES,
]


def fetch_model(repository: str) -> Path:
    """Return the cache directory of a hub repository. A cached model needs no network."""
    try:
        return find_cached_model(repository) or download_model(repository)
    except ModelError:
        raise
    except Exception as error:  # huggingface_hub also raises the errors of its HTTP library
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(
            f"{repository}: no such directory, and it could not be downloaded from "
            f"{constants.ENDPOINT} ({cause}). Check the name and the connection, or name a "
            "directory that holds the model."
        ) from error


def find_cached_model(repository: str) -> Path | None:
    """Return the cache directory if it has the weights and a tokenizer. The rest is optional."""
    config_path = try_to_load_from_cache(repository, "config.json")
    if not isinstance(config_path, str):
        return None
    directory = Path(config_path).parent
    file_names = {path.name for path in directory.iterdir()}
    has_tokenizer = "tokenizer.json" in file_names or {"vocab.json", "merges.txt"} <= file_names
    if has_tokenizer and _has_all_weights(file_names):
        return directory
    return None


def _has_all_weights(file_names: set[str]) -> bool:
    if "model.safetensors" in file_names:
        return True
    shard_count = 0
    for name in file_names:
        match = re.fullmatch(r"model-\d+-of-(\d+)\.safetensors", name)
        if match:
            shard_count += 1
            if shard_count == int(match[1]):
                return True
    return False


def download_model(repository: str) -> Path:
    """Download one file at a time, since `snapshot_download` lists files with no timeout."""
    print(f"Downloading {repository} from {constants.ENDPOINT}.", file=sys.stderr)
    directory = _download_file(repository, "config.json", "main").parent
    commit = directory.name
    file_names = _list_files(repository, commit)
    if not any(fnmatchcase(name, WEIGHT_FILES) for name in file_names):
        raise ModelError(
            f"{repository}: has no model.safetensors, and pickled weights are never opened"
        )
    for pattern in FILE_PATTERNS:
        for name in file_names:
            if fnmatchcase(name, pattern):
                _download_file(repository, name, commit)
    return directory


def _download_file(repository: str, name: str, revision: str) -> Path:
    progress_class = get_progress_class()
    return Path(hf_hub_download(repository, name, revision=revision, tqdm_class=progress_class))


def _list_files(repository: str, commit: str) -> list[str]:
    """Return the repository's file names. `model_info` makes this request without retries."""
    response = http_backoff(
        "GET",
        f"{constants.ENDPOINT}/api/models/{repository}/revision/{commit}",
        headers=build_hf_headers(),
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
    )
    hf_raise_for_status(response)
    return [file["rfilename"] for file in response.json()["siblings"]]
