"""A finished run, or any model, loaded for inference on new text."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from data import InputError
from data.chat import PromptFormat
from data.labelled import Record, read_held_out
from data.poems import read_poems
from data.preferences import PreferenceColumns, read_preferences, read_prompts
from data.read_log import ReadLog
from data.tables import Column
from gpt2 import GPT2, Runtime, Sampling, Tokenizer
from gpt2.fast.checks import verify_and_prepare_model
from tasks.classification.classifier import Classifier, ClassifierConfig
from tasks.classification.data import get_template_texts
from tasks.classification.results import create_prediction_rows
from tasks.generation.generator import TextGenerator, is_sonnet_model, load_prompt_format
from tasks.option_spec import format_flag
from tasks.options import SonnetOptions
from tasks.paraphrase import get_question_columns
from tasks.runs import migrations
from tasks.runs.directory import RunDirectory
from tasks.runs.run import warn_if_unfinished
from tasks.scoring import TextScorer
from tasks.sentiment import get_review_columns
from tasks.sonnet.generator import SonnetGenerator, parse_opening

SAMPLING_OPTIONS = [field.name for field in fields(Sampling)]


@dataclass
class ClassPredictor:
    classifier: Classifier
    settings: Mapping[str, Any]  # of its run

    @property
    def text_count(self) -> int:
        return len(self.classifier.description.template.pieces) - 1

    def __call__(self, *texts: str) -> dict[str, float]:
        """Return each label's probability for one text, or for one pair of texts."""
        if len(texts) != self.text_count or not "".join(texts).strip():
            raise InputError(
                f"this run takes {self.text_count} quoted, non-empty text(s), got {list(texts)}"
            )
        logps = self.classifier.predict([[text.strip() for text in texts]])[0]
        label_names = self.classifier.description.labels.names
        return dict(zip(label_names, logps.exp().tolist(), strict=True))

    def read_records(
        self,
        path: Path,
        columns: Sequence[str] = (),
        encoding: str | None = None,
        label_column: Column | None = None,
    ) -> list[Record]:
        """Read the examples in `path`. Without `columns`, the run's own text columns are used."""
        config = self.classifier.description
        if self.settings.get("preferences") and not (columns or label_column):
            with suppress(InputError):  # the file may have the form that the run trained on
                return self.read_pairs(path, encoding)
        if not (columns or config.layout):  # without a saved layout, the options name the columns
            columns = self.settings.get("text_columns") or []
            if self.settings.get("text_column"):
                columns = [self.settings["text_column"]]
        if len(columns) not in (0, self.text_count):
            raise InputError(f"this run reads {self.text_count} text column(s), got {len(columns)}")
        if self.text_count == 1:
            text_columns = get_review_columns(columns[0] if columns else None)
        else:
            text_columns = get_question_columns((columns[0], columns[1]) if columns else None)
        read_log = ReadLog()
        records = read_held_out(
            path, text_columns, label_column, config.layout, config.labels, read_log, encoding
        )
        print("\n".join(read_log.lines), file=sys.stderr)
        return records

    def read_pairs(self, path: Path, encoding: str | None) -> list[Record]:
        roles = ("prompt", "chosen", "rejected")
        columns = PreferenceColumns(*(self.settings.get(f"{role}_column") for role in roles))
        rows, _ = read_preferences(path, ReadLog(), encoding, columns, answers_are_labels=True)
        template = self.classifier.description.template
        rows_in_file_order = sorted(rows, key=lambda row: row.line)
        return [
            Record(str(index), get_template_texts(template, path, row), "")
            for index, row in enumerate(rows_in_file_order)
        ]

    def apply_to_file(
        self, path: str | Path, columns: Sequence[str] = (), encoding: str | None = None
    ) -> list[dict[str, Any]]:
        """Return a prediction for each row of `path`, as in a run's `predictions/`."""
        records = self.read_records(Path(path), columns, encoding)
        logps = self.classifier.predict([record.texts for record in records])
        return create_prediction_rows(records, logps, self.classifier.description.labels)


@dataclass
class TextPredictor:
    generator: TextGenerator
    prompt_format: PromptFormat
    sonnet_generator: SonnetGenerator | None  # for a sonnet run
    settings: Mapping[str, Any]  # of its run
    text_count = 1

    def __call__(self, *texts: str) -> str:
        """Return the opening or prompt, followed by its continuation."""
        if len(texts) != 1 or not texts[0].strip():
            raise InputError(f"this run takes one quoted, non-empty text, got {list(texts)}")
        if self.sonnet_generator:
            return self.sonnet_generator.complete_openings([parse_opening(texts[0])])[0]
        return self.generator.complete_prompts([self.prompt_format.apply(texts[0])])[0]

    def apply_to_file(
        self, path: str | Path, columns: Sequence[str] = (), encoding: str | None = None
    ) -> list[dict[str, Any]]:
        """Return an `id` and a `prediction` for each opening or prompt in `path`."""
        if len(columns) > 1:
            raise InputError(f"this run reads one column, got {len(columns)}: {list(columns)}")
        read_log = ReadLog()
        if self.sonnet_generator:
            column = columns[0] if columns else None
            poems = read_poems(Path(path), read_log, encoding, column=column)
            rows = [(poem.id, poem.opening) for poem in poems]
        else:
            column = columns[0] if columns else self.settings.get("prompt_column")
            rows, _ = read_prompts(Path(path), read_log, encoding, column, self.prompt_format)
        print("\n".join(read_log.lines), file=sys.stderr)

        prompts = [prompt for _, prompt in rows]
        predictions: Sequence[str | None]
        if self.sonnet_generator:
            predictions = self.sonnet_generator.complete_openings(prompts)
        else:
            predictions = self.generator.predict(prompts)
        return [
            {"id": row_id, "prediction": prediction}
            for (row_id, _), prediction in zip(rows, predictions, strict=True)
        ]


def read_run_settings(path: str | Path) -> dict[str, Any]:
    """Return the settings of the run in `path`, or {} if `path` is a model and not a run."""
    directory = RunDirectory(path)
    has_config = (directory.path / "config.json").is_file()
    if not (has_config and "format_version" in directory.read_json("config.json")):
        return {}
    settings = directory.read_config()["settings"]
    if not (directory.model / "model.safetensors").exists():
        raise InputError(f"{path}: the run has no model yet; finish it with --resume")
    warn_if_unfinished(directory)
    return settings


def reject_overrides(overrides: Mapping[str, Any], names: Sequence[str], context: str) -> None:
    for name in names:
        if name in overrides:
            raise InputError(f"{format_flag(name)} has no effect on {context}; leave it out")


def load_run(
    path: str | Path, device: str = "auto", seed: int | None = None, **decoding: Any
) -> ClassPredictor | TextPredictor:
    """Load a classifier or a language model for inference.

    Args:
        path: A run's directory, a model's directory or a hub name.
        device: auto, cuda, cuda:N, mps or cpu.
        seed: The sampling seed. The default is the run's.
        **decoding: Decoding options, such as `temperature`, that override the run's.
    """
    settings = read_run_settings(path)
    arguments = decoding | {"seed": seed}
    overrides = {name: value for name, value in arguments.items() if value is not None}
    SonnetOptions.validate_values(overrides)

    def get_setting(name: str) -> Any:
        return (settings | overrides).get(name, getattr(SonnetOptions, name))

    runtime = Runtime.choose(device, get_setting("precision"), get_setting("plain"), graphs=True)
    if ClassifierConfig.read_from_model(path):
        reject_overrides(overrides, list(decoding), "a classifier")
        return ClassPredictor(Classifier.load(path, runtime), settings)

    writes_sonnets = is_sonnet_model(path)
    if not writes_sonnets:
        context = "a model that does not write sonnets"
        reject_overrides(overrides, ["decoding", "candidates"], context)
    elif get_setting("decoding") == "plain":
        reject_overrides(overrides, ["candidates"], "--decoding plain")
    else:
        context = "the search for form (see --decoding plain)"
        reject_overrides(overrides, [*SAMPLING_OPTIONS, "max_new_tokens"], context)

    model = GPT2.from_pretrained(path)
    runtime = verify_and_prepare_model(model, runtime, decodes=True)
    generator = TextGenerator(
        TextScorer(model, runtime, get_setting("token_budget")),
        Tokenizer.from_pretrained(path),
        Sampling(**{name: get_setting(name) for name in SAMPLING_OPTIONS}),
        get_setting("max_new_tokens"),
        get_setting("seed"),
    )
    sonnet_generator = None
    if writes_sonnets:
        poems = migrations.read_training_poems(Path(path))
        sonnet_generator = SonnetGenerator(
            generator, poems, get_setting("decoding"), get_setting("candidates")
        )
    prompt_format = load_prompt_format(path) or PromptFormat()
    return TextPredictor(generator, prompt_format, sonnet_generator, settings)
