"""How runs of earlier formats are read. No other module knows a format version.

Format 1 was written by releases 0.1.0 and 0.2.0, and format 2 by release 0.3.0.
"""

import hashlib
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from data import InputError
from data.poems import read_poems
from data.read_log import ReadLog
from data.sampling import split_off_dev
from data.sources import SONNETS
from gpt2 import pretrained
from tasks.batches import Example, draw_batches
from tasks.scoring import ClassScorer
from tasks.trainer import Trainer

FORMAT_VERSION = 3

# Settings that earlier runs lack, with the values that reproduce those runs.
ADDED_SETTINGS: dict[str, Any] = {
    "lowest_lr_share": 1.0,
    "lm_weight": 0.0,
    "tie_weight": 1.0,
    "set": [],
    "optimizer": "adamw",
    "schedule": "linear",
}
ADDED_CLASSIFIER_SETTINGS: dict[str, Any] = {"average_share": 0.0}
ADDED_TASK_SETTINGS: dict[str, dict[str, Any]] = {
    "sentiment": {"phrases": False},
    "sonnet": {"rounds": 1, "plain_samples": None, "text_column": None},
    "text": {"text_column": None},
}
RENAMED_STATE_FIELDS = {
    "epochs_judged": "evaluated_epoch_count",
    "examples": "trained_example_count",
    "seconds": "training_seconds",
    "sample_size": "dev_subset_size",
    "round": "round_index",
    "round_start": "round_start_step",
    "earlier_examples": "earlier_example_count",
}


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_config(directory: Path) -> dict[str, Any]:
    """Return the `config.json` of the run in `directory`, in the current format."""
    path = directory / "config.json"
    config = pretrained.read_json(path) if path.exists() else {}
    if "format_version" not in config:
        raise InputError(f"{directory}: not a run's directory")
    version = config["format_version"]
    if version > FORMAT_VERSION:
        raise InputError(
            f"{directory}: saved by a newer release of this project, in format {version}. "
            f"This release reads formats 1 to {FORMAT_VERSION}; upgrade it."
        )
    if version == FORMAT_VERSION:
        return config

    settings = config.get("settings", {})
    added_settings = ADDED_SETTINGS | ADDED_TASK_SETTINGS.get(config.get("task", ""), {})
    if "label_column" in settings:  # a classifier, which may be a user's own task
        added_settings |= ADDED_CLASSIFIER_SETTINGS
    if config.get("task") == "paraphrase":
        added_settings["dataset"] = _infer_paraphrase_dataset(config)
    return config | {
        "format_version": FORMAT_VERSION,
        "original_format_version": version,
        "settings": added_settings | settings,
        "source_sha256": {},
    }


def _infer_paraphrase_dataset(config: dict[str, Any]) -> str:
    """Downloads came from GLUE, whose files are Parquet. The course's files are CSV."""
    for role, file in config.get("data", {}).items():
        is_user_file = bool(config["settings"].get(role))
        if not is_user_file and file["path"].endswith(".parquet"):
            return "glue"
    return "course"


def _read_original_version(directory: Path) -> int:
    """Return the format in which the run began, or the current one if there is no run."""
    if not (directory / "config.json").is_file():
        return FORMAT_VERSION
    return int(read_config(directory).get("original_format_version", FORMAT_VERSION))


def _read_rows(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []


def read_checkpoint_metadata(
    file_metadata: dict[str, str], tensor_keys: list[str], parameter_groups: list[list[str]]
) -> dict[str, Any]:
    """Return a checkpoint's metadata in the current format.

    Args:
        file_metadata: The metadata of the safetensors file.
        tensor_keys: The names of its tensors.
        parameter_groups: The weights' names in each group of the resumed optimiser.
    """
    if "checkpoint" in file_metadata:
        return dict(json.loads(file_metadata["checkpoint"]))

    notes = json.loads(file_metadata["notes"])
    state = {RENAMED_STATE_FIELDS.get(key, key): value for key, value in notes["progress"].items()}
    global_step = state.pop("step")
    state["last_evaluated_step"] = state.get("round_start_step", 0)
    if "optimizer" in notes:
        optimizer = json.loads(notes["optimizer"])
    else:  # format 1 has only tensors, named KIND/WEIGHT
        optimizer = {"state": {}, "groups": []}
        for key in tensor_keys:
            kind, weight_name = key.split("/")
            if kind != "weight":
                optimizer["state"].setdefault(weight_name, {})[kind] = {"tensor": key}
    return {
        "global_step": global_step,
        "trainer_state": state,
        "optimizers": [_encode_dicts(_create_state_dict(optimizer, parameter_groups))],
        "parameter_groups": parameter_groups,
        "scaler": notes["scaler"],
        "log_size": notes["log_bytes"],
    }


def _create_state_dict(
    optimizer: dict[str, Any], parameter_groups: list[list[str]]
) -> dict[str, Any]:
    """Formats 1 and 2 keep the optimiser's state by weight name, and a `state_dict` by index."""
    names = [name for group in parameter_groups for name in group]
    indices = {name: index for index, name in enumerate(names)}
    states = optimizer["state"]
    saved_groups = optimizer["groups"]
    if len(saved_groups) != len(parameter_groups):
        saved_groups = [{} for _ in parameter_groups]
    return {
        "state": {indices[name]: states[name] for name in names if states.get(name)},
        "param_groups": [
            saved_group | {"params": [indices[name] for name in group]}
            for saved_group, group in zip(saved_groups, parameter_groups, strict=True)
        ],
    }


def _encode_dicts(value: Any) -> Any:
    """Convert to the form of `optimizer_state.encode_state`. Tensors have that form already."""
    if isinstance(value, dict) and value.keys() != {"tensor"}:
        return {"dict": [[key, _encode_dicts(item)] for key, item in value.items()]}
    if isinstance(value, list):
        return [_encode_dicts(item) for item in value]
    return value


class PairConstruction(NamedTuple):
    """How a classifier builds its pairs. A resumed run keeps the way that it began with."""

    tied_prompts: set[str] | None = None  # the examples that are ties, if they are not computed
    shuffles_mismatched: bool = True  # otherwise KTO's mismatched answer is the next example's
    splits_before_filtering: bool = True  # otherwise the loss drops rows before dev is split off


def read_pair_construction(directory: Path) -> PairConstruction:
    """Return how the classifier run in `directory`, if there is one, built its pairs."""
    version = _read_original_version(directory)
    if version == FORMAT_VERSION:
        return PairConstruction()
    tied_prompts = None
    if version == 1 and (directory / "preferences.jsonl").exists():
        rows = _read_rows(directory / "preferences.jsonl")
        tied_prompts = {row["prompt"] for row in rows if row["tie"]}
    return PairConstruction(tied_prompts, shuffles_mismatched=False, splits_before_filtering=False)


def must_keep_recorded_pairs(directory: Path) -> bool:
    """In format 1, `preferences.jsonl` is the only record of the ties that the loss dropped."""
    return (directory / "preferences.jsonl").exists() and _read_original_version(directory) == 1


class ResumedExamplesCheck:
    """A checkpoint of format 1 has no hash of its examples, so other records must identify them.

    The data files are unchanged, but the readers may now read them differently. One of these
    is sufficient, in this order: the run's pairs, its reference scores, data that the project
    itself supplies, or the tokens that a classifier's optimiser has seen.
    """

    PAIR_KEYS = ("prompt", "chosen", "rejected", "reference", "tie")

    def __init__(self, directory: Path, is_enabled: bool) -> None:
        self.directory = directory
        has_checkpoint = is_enabled and any(directory.glob("state/*checkpoint.safetensors"))
        self.is_pending = False
        if has_checkpoint:  # config.json is converted once the check has passed
            self.is_pending = pretrained.read_json(directory / "config.json")["format_version"] == 1

    def check_pairs(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Compare `rows` with `preferences.jsonl`, before they replace it."""
        if not self.is_pending:
            return
        saved_rows = _read_rows(self.directory / "preferences.jsonl")
        if not saved_rows or "round" in saved_rows[0]:  # format 1 did not write this file
            return
        expected = [[row[key] for key in self.PAIR_KEYS] for row in saved_rows]
        actual = [[row[key] for key in self.PAIR_KEYS] for row in rows]
        if not any(pair[-1] for pair in actual):  # the file also lists ties that the loss dropped
            expected = [pair for pair in expected if not pair[-1]]
        if actual != expected:
            self.refuse("the pairs in its preferences.jsonl differ from those that are built now")
        self.is_pending = False

    def check_reference_scores(self, expected: Tensor, actual: Tensor) -> None:
        """Compare the saved and the recomputed log-probabilities (answers,) of all examples."""
        # Another device or precision changes a sum by far less than another token does.
        if expected.shape != actual.shape or not actual.allclose(expected, rtol=5e-3, atol=0.1):
            self.refuse("its reference scores differ from those of the examples that are built now")
        self.is_pending = False

    def check_trained_tokens(self, trainer: Trainer, epochs: Sequence[Sequence[Example]]) -> None:
        """Apply the remaining checks to a restored trainer, and refuse if none is possible."""
        if not self.is_pending:
            return
        settings = read_config(self.directory)["settings"]
        if not (settings["train"] or settings["preferences"]):
            return
        scorer = trainer.scorer
        embedding_state = trainer.optimizer.state.get(scorer.model.token_embedding.weight, {})
        # A loss on the next token gives every row of the tied embedding a gradient.
        predicts_tokens = not isinstance(scorer, ClassScorer) or settings["lm_weight"] > 0
        if predicts_tokens or "exp_avg_sq" not in embedding_state:
            self.refuse("it recorded nothing that shows which examples it read from your file")

        # AdamW's second moment is zero in exactly the rows that never had a gradient.
        expected = set(embedding_state["exp_avg_sq"].any(dim=1).nonzero().flatten().tolist())
        assert isinstance(scorer, ClassScorer)
        actual = set(scorer.head.tolist()) if scorer.tied else set()
        batch_size, seed = trainer.settings.effective_batch_size, trainer.settings.seed
        batches = [
            batch
            for epoch, examples in enumerate(epochs)
            for batch in draw_batches(examples, batch_size, seed, epoch)
        ]
        for batch in batches[: trainer.global_step]:
            actual.update(token for example in batch for token in example.prompt)
        may_have_skipped_steps = trainer.scaler.is_enabled()
        if not (expected <= actual if may_have_skipped_steps else expected == actual):
            self.refuse("it trained on other tokens than those of the examples that are built now")

    def refuse(self, reason: str) -> NoReturn:
        raise InputError(
            f"{self.directory}: cannot resume, because the release that began it may have read "
            f"other examples from the same files: {reason}. Finish it with release 0.2.0, or "
            "start again with --overwrite."
        )


def read_training_poems(directory: Path) -> list[str]:
    """Return the poems whose words a sonnet run's search uses. Format 1 saved only their path."""
    if (directory / "poems.jsonl").exists():
        return [row["poem"] for row in _read_rows(directory / "poems.jsonl")]
    files = {}
    if directory.is_dir():
        files = pretrained.read_json(directory / "config.json").get("data", {})
    train_file = files.get("train", {"path": "", "sha256": ""})
    for path in (Path(train_file["path"]), SONNETS["train"]):
        if path.is_file() and compute_file_sha256(path) == train_file["sha256"]:
            poems = read_poems(path)
            if "dev" not in files:
                _, poems = split_off_dev(poems, path, ReadLog())
            return [poem.text for poem in poems]
    print(
        "The run's training poems are missing, so the search uses Shakespeare's.", file=sys.stderr
    )
    return [poem.text for poem in read_poems(SONNETS["train"])]
