"""Where each data set's files are: in a directory, bundled, or downloaded once into the cache."""

import hashlib
import os
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import pooch

from data import InputError

BUNDLED = Path(__file__).parent / "bundled"
SONNETS = {split: BUNDLED / f"sonnets-{split}.txt" for split in ("train", "dev", "test")}
GITHUB = "https://raw.githubusercontent.com"
COURSE_URL = f"{GITHUB}/cfifty/public_cs224n_gpt/7570cfa4385f3417298573c770df5ddfe2d97f89/data/"
TREEBANK_URL = (
    f"{GITHUB}/prrao87/fine-grained-sentiment/"
    "a4401669eecbe9dda494faf36afe1e6a0b065a38/data/sst/raw_data/"
)
GLUE_URL = (
    "https://huggingface.co/datasets/nyu-mll/glue/resolve/"
    "bcdcba79d07bc864c1c254ccfcedcce55bcc9a8c/qqp/"
)


@dataclass(frozen=True)
class Source:
    """The files of one data set."""

    file_names: Mapping[str, str]  # the file name of each split
    base_url: str = ""
    checksums: tuple[str, ...] = ()  # one for each split: `sha256:HEX` or `git-blob:HEX`
    other_train_names: tuple[str, ...] = ()  # also accepted in --data-dir

    def find_in_directory(self, directory: Path) -> dict[str, Path]:
        """Return the path of each split that exists in `directory`."""
        if not directory.is_dir():
            raise InputError(f"--data-dir {directory}: no such directory")
        names = [*self.file_names.items(), *(("train", name) for name in self.other_train_names)]
        return {split: directory / name for split, name in names if (directory / name).is_file()}

    def download(self, skip: Collection[str]) -> dict[str, Path]:
        """Return the cached path of each split that is not in `skip`, downloading it if needed."""
        cache = Path(os.environ.get("GPT2_DATA_CACHE") or pooch.os_cache("gpt2-preferences"))
        checksums = dict(zip(self.file_names, self.checksums, strict=True))
        names = {split: name for split, name in self.file_names.items() if split not in skip}
        for split, name in names.items():
            try:
                download_file(self.base_url + name, cache / name, checksums[split])
            except (OSError, ValueError) as error:
                cause = error if type(error) is ValueError else type(error).__name__
                raise InputError(
                    f"{name} could not be downloaded ({cause}). Try again, or fetch "
                    f"{', '.join(names.values())} from {self.base_url} into a directory "
                    "and name it with --data-dir. --demo needs no download."
                ) from error
        return {split: cache / name for split, name in names.items()}


def download_file(url: str, path: Path, checksum: str) -> None:
    """Download `url` to `path`, unless that file has `checksum`. A damaged file is not kept."""
    if path.is_file() and has_checksum(path, checksum):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    pooch.get_logger().info("Downloading %s to %s", url, path)
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        temporary_path = Path(directory) / path.name
        pooch.HTTPDownloader()(url, str(temporary_path), None)
        if not has_checksum(temporary_path, checksum):
            raise ValueError(f"it arrived damaged: expected the checksum {checksum}")
        temporary_path.replace(path)


def has_checksum(path: Path, checksum: str) -> bool:
    algorithm, _, expected = checksum.partition(":")
    prefix = ""
    if algorithm == "git-blob":  # git hashes the file's size before its content
        algorithm = "sha1"
        prefix = f"blob {path.stat().st_size}\0"
    digest = hashlib.new(algorithm, prefix.encode())
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest() == expected


def _get_course_names(stem: str) -> dict[str, str]:
    return {
        "train": f"{stem}-train.csv",
        "dev": f"{stem}-dev.csv",
        "test": f"{stem}-test-student.csv",
    }


SOURCES = {
    "sst": Source(
        _get_course_names("ids-sst"),
        COURSE_URL,
        (
            "sha256:03b2b625c090f94a6afd59f114cde5282e2053aab0b101e87ed695d8a0c5b1df",
            "sha256:a186ce94577635fbe10beaaddd50f16cccf6c30973221cefdf90deed2a584bfe",
            "sha256:bdd5a767faa0c26782117e37767ece154c30d5d04fb8727d09c71e3850a55c7b",
        ),
    ),
    "sst-phrases": Source(
        {"train": "train.txt"},
        TREEBANK_URL,
        ("sha256:e2f3f41b0b1e6d4dddc0effe3bfc2d27ed8928079aa9a03d652311614fc5feb7",),
        other_train_names=("sst-train-trees.txt", "sst-train-trees.txt.gz"),
    ),
    "cfimdb": Source(
        _get_course_names("ids-cfimdb"),
        COURSE_URL,
        (
            "sha256:140fc513045a966109faed46a5c7a898767b96714d71bcb9c15f659129fadcea",
            "sha256:3087f571b66860fe5d035b5a018d08202ad3fd3720e4821c04b2acf6c7ded559",
            "sha256:7ae611548c9eac879e9ebb406cc9f8ae68ff12f78090e4965af5cbdfa06240f4",
        ),
    ),
    "qqp": Source(
        _get_course_names("quora"),
        COURSE_URL,
        (
            "git-blob:1f2e73b884113e629e2786001fb9cc8ae4a696c1",
            "git-blob:97f9430a53b7f5544f857ff27a236c40bb42b5c7",
            "git-blob:a1b1e5ba3ef282ba1e9b169c509eb80dbbc68666",
        ),
    ),
    # GLUE's 391,000 unlabelled test pairs would take longer than training, so they are left out.
    "glue-qqp": Source(
        {"train": "train-00000-of-00001.parquet", "dev": "validation-00000-of-00001.parquet"},
        GLUE_URL,
        (
            "sha256:4d6f02e643f7c36e9a4f7d4971a5ee9bd74063a319452fe6c87850c739774cd7",
            "sha256:efd86a539c412d74874ee451573d7bd142f56c47fe36de033b9f367d8bb0fa71",
        ),
    ),
    "sonnets": Source(
        {
            "train": "sonnets.txt",
            "dev": "TRUE_sonnets_held_out_dev.txt",
            "test": "sonnets_held_out.txt",
        }
    ),
}
