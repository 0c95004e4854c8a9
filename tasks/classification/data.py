"""A classifier's data: located, read, validated and split before any model loads."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from data import InputError
from data.labelled import (
    LABEL_NAMES,
    Record,
    get_split_keys,
    get_text_key,
    read_held_out,
    read_training,
)
from data.labels import Labels, normalize_label
from data.preferences import Preference, read_preferences
from data.read_log import ReadLog
from data.sampling import log_overlap, sample_subset, split_off_dev
from data.sources import BUNDLED, SOURCES
from data.tables import Column
from tasks import preferences
from tasks.classification.classifier import ClassifierConfig
from tasks.classification.phrases import read_training_phrases
from tasks.losses import LOSSES
from tasks.options import ClassifierOptions, SentimentOptions
from tasks.prompts import Template
from tasks.runs import migrations

MAX_SHOWN_LABELS = 20
MAX_SHOWN_PROMPT_CHARACTERS = 600
MAX_UNCHECKED_CLASS_COUNT = 20  # with more, each answer must occur twice on average


class ClassData:
    """The records, labels and template of a run.

    Args:
        options: The run's options.
        dataset: A key of `data.sources.SOURCES`, or None to read only the user's files.
        columns: The column of each text that fills the template, by its name in messages.
        template: The prompt, unless the classifier in --model has its own.

    Attributes:
        training: The labelled training records.
        preferences: The pairs in --preferences, grouped by prompt.
        splits: The records of `dev` and `test`, where those exist.
        saved_config: The config of the classifier in --model, if its head is reused.
    """

    def __init__(
        self,
        options: ClassifierOptions,
        dataset: str | None,
        columns: dict[str, Column],
        template: Template,
    ) -> None:
        if template.text_count != len(columns):
            raise InputError(
                f"--template must contain {{}} {len(columns)} time(s), once for each text, "
                f"but {template.text!r} has {template.text_count}"
            )
        self.options = options
        self.read_log = ReadLog()
        self.pair_construction = migrations.PairConstruction()
        if options.resume:
            run_directory = options.get_output_directory(latest=True)
            self.pair_construction = migrations.read_pair_construction(run_directory)
        self.saved_config = self.read_saved_config(template)
        self.template = self.saved_config.template if self.saved_config else template
        self.files = self.find_files(dataset)

        label_column = Column.from_option(LABEL_NAMES, options.label_column, "--label-column")
        self.training: list[Record] = []
        self.layout = self.saved_config.layout if self.saved_config else None
        if path := self.files.get("train"):
            self.training, self.layout = read_training(
                path, columns, label_column, self.read_log, options.encoding
            )
        self.preferences = self.read_preferences(options.preferences) if options.preferences else []
        self.labels = self.find_labels()
        self.splits = {
            split: read_held_out(
                path,
                columns,
                label_column,
                self.layout,
                self.labels,
                self.read_log,
                options.encoding,
                skip_invalid_rows=split == "test",
            )
            for split, path in self.files.items()
            if split in ("dev", "test")
        }
        if "dev" in self.splits and not any(map(is_scored, self.splits["dev"])):
            raise InputError(
                f"{self.files['dev']}: no row has a label in the training file's column. "
                "To predict alone, pass it as --test."
            )
        if options.epochs and "dev" not in self.splits:
            self.split_off_dev()
        if self.preferences:  # after the split, so that every loss gets the same dev set
            self.preferences = self.filter_preferences(self.preferences)
        self.training = sample_subset(self.training, options.limit, options.seed)[0]
        self.preferences = sample_subset(self.preferences, options.limit, options.seed)[0]
        if isinstance(options, SentimentOptions) and options.phrases:
            path = self.files["phrases"] = self.find_phrase_file()
            held_out = [record for records in self.splits.values() for record in records]
            self.training += read_training_phrases(path, self.training, held_out, self.read_log)
        self.log_summary()

    def read_saved_config(self, template: Template) -> ClassifierConfig | None:
        """Return the config of the classifier in --model, or None if it is none for this task.

        It keeps its own template. A classifier that transformers saved has none, so it gets
        `template` if the user gave --template, and otherwise only the texts.
        """
        options = self.options
        config = ClassifierConfig.read_from_model(options.model)
        if config and not config.task:
            if "template" not in options.overrides:
                template = Template.create_bare(template.text_count)
            return replace(config, task=options.task, template=template)
        if not config or config.task != options.task:
            return None
        if config.template != template:
            self.read_log.add(f"Keeping the prompt that {options.model} was trained with.")
        template_fields = {"template": "text", "clean": "clean", "both_orders": "both_orders"}
        for option_name, field in template_fields.items():
            if getattr(config.template, field) != getattr(template, field):
                reason = f"on {options.model}, which keeps its prompt"
                options.reject_unused_options(option_name, reason)
        return config

    def find_files(self, dataset: str | None) -> dict[str, Path]:
        """Return each file's path by its role. The user's files replace those of `dataset`."""
        options = self.options
        user_files = options.get_user_files()
        needs_training = not options.preferences and bool(options.epochs or not self.saved_config)
        dataset_files = self.find_dataset_files(dataset, needs_training)
        if not needs_training:
            dataset_files.pop("train", None)
        files = dataset_files | user_files
        if not files or (needs_training and "train" not in files):
            if dataset is None:
                raise InputError("this task has no data set of its own; give a file with --train")
            missing_name = SOURCES[dataset].file_names["train" if needs_training else "dev"]
            raise InputError(f"{options.data_dir}: no {missing_name}")
        if dataset_files.keys() <= user_files.keys():
            options.reject_unused_options("data_dir", "when it adds no file to your own")
            if options.preset == "report" or not options.epochs:
                options.reject_unused_options("dataset", "on your own files here")
        if files.keys() == {"preferences"}:
            options.reject_unused_options("label_column text_column text_columns", "on preferences")
        return files

    def find_dataset_files(self, dataset: str | None, needs_training: bool) -> dict[str, Path]:
        """Return the paths of `dataset` by split: the demo's, those in --data-dir, or downloads."""
        options = self.options
        if dataset is None:
            reason = "on a task that has no data set of its own"
            options.reject_unused_options("demo data_dir", reason)
            return {}
        if options.demo:
            self.read_log.add(
                "Demo data: small, model-written and model-labelled, and no benchmark."
            )
            splits = ("train", "dev")
            return {split: BUNDLED / f"demo-{options.task}-{split}.tsv" for split in splits}
        if options.data_dir:
            return SOURCES[dataset].find_in_directory(options.data_dir)
        user_files = options.get_user_files()
        if user_files and ("train" in user_files or not needs_training):
            return {}
        skipped_splits = set(user_files)
        if not needs_training:
            skipped_splits.add("train")
        return SOURCES[dataset].download(skipped_splits)

    def read_preferences(self, path: Path) -> list[list[Preference]]:
        """Return the pairs in `path`, grouped by prompt, each with the template's texts."""
        options = self.options
        columns = options.get_preference_columns()
        rows, _ = read_preferences(
            path, self.read_log, options.encoding, columns, answers_are_labels=True
        )
        preferences.require_columns(path, rows, options.loss)
        rows = [row._replace(texts=get_template_texts(self.template, path, row)) for row in rows]
        groups = preferences.drop_invalid_pairs(rows, self.read_log, key=normalize_label)
        if not self.pair_construction.splits_before_filtering:
            groups = self.filter_preferences(groups)
        return groups

    def filter_preferences(self, groups: list[list[Preference]]) -> list[list[Preference]]:
        """Drop the rows that the loss cannot use."""
        loss = LOSSES[self.options.loss]
        return preferences.filter_pairs_for_loss(groups, loss, self.options, self.read_log)

    def find_phrase_file(self) -> Path:
        """Return the treebank's file in --data-dir, or else download it."""
        source = SOURCES["sst-phrases"]
        if self.options.data_dir:
            files = source.find_in_directory(self.options.data_dir)
            if files:
                return files["train"]
        return source.download(skip=())["train"]

    def find_labels(self) -> Labels:
        """Return the classes of the training data. If they are new, clear `saved_config`."""
        options = self.options
        path = self.files.get("preferences") or self.files.get("train")
        rows = [row for group in self.preferences for row in group]
        spellings = [record.label for record in self.training]
        for row in rows:
            answers = (row.chosen, row.rejected, row.gold)
            spellings += [answer for answer in answers if answer.strip()]
        labels = Labels.from_spellings(spellings)
        if self.saved_config:
            saved_labels = self.saved_config.labels
            saved_keys = set(map(normalize_label, saved_labels.names))
            if not spellings or set(map(normalize_label, labels.names)) == saved_keys:
                reason = f"on {options.model}, which keeps its head"
                options.reject_unused_options("label_words head", reason)
                return replace(saved_labels, ordered=saved_labels.ordered and options.ordered)
            shown_names = ", ".join(saved_labels.names[:MAX_SHOWN_LABELS])
            mismatch = f"{options.model} has other labels ({shown_names}) than {path}"
            if not options.epochs:
                raise InputError(f"{mismatch}. Train a new head, or leave the file out.")
            self.read_log.add(f"{mismatch}, so it gets a new head.")
            self.saved_config = None
        if len(labels) < 2:
            raise InputError(f"{path}: needs at least two classes, but has {list(labels.names)}")
        if rows and len(labels) > max(MAX_UNCHECKED_CLASS_COUNT, len(spellings) / 2):
            raise InputError(
                f"{path}: the answers, such as {labels.names[0][:40]!r}, are not classes. "
                "For preferences between texts, use train_text.py."
            )
        is_ordered = labels.ordered and options.ordered
        if not is_ordered:
            options.reject_unused_options("ordered smoothing", "on classes that have no order")
        return replace(labels, ordered=is_ordered)

    def split_off_dev(self) -> None:
        """Move a part of `preferences`, or else of `training`, to `splits["dev"]`."""
        if not self.preferences:
            self.splits["dev"], self.training = split_off_dev(
                self.training,
                self.files["train"],
                self.read_log,
                get_split_keys,
                lambda record: record.label,
            )
            return
        dev_groups, self.preferences = split_off_dev(
            self.preferences,
            self.files["preferences"],
            self.read_log,
            keys=lambda group: [get_text_key(group[0].texts)],
        )
        self.splits["dev"] = []
        for group in dev_groups:
            row = min(group, key=lambda row: row.tie)  # the first that is not a tie, if any
            label = row.gold.strip() or row.chosen
            self.splits["dev"].append(Record(id=str(row.line), texts=row.texts, label=label))

    def get_training_texts(self) -> list[tuple[str, ...]]:
        """Return the texts of each training example."""
        if self.preferences:
            return [group[0].texts for group in self.preferences]
        return [record.texts for record in self.training]

    def log_summary(self) -> None:
        """Log the classes, each split's overlap with training, and the first example's prompt."""
        counts = Counter(self.labels.index(record.label) for record in self.training)
        classes = [
            f"{name} ({counts[index]:,})" if counts else name
            for index, name in enumerate(self.labels.names)
        ]
        order = "ordered" if self.labels.ordered else "unordered"
        self.read_log.add(f"{len(classes)} {order} classes: {', '.join(classes)}.")

        training_texts = self.get_training_texts()
        training_keys = set(map(get_text_key, training_texts))
        for split, records in self.splits.items():
            split_keys = (get_text_key(record.texts) for record in records)
            log_overlap(training_keys, split_keys, split, self.read_log)

        held_out_texts = [record.texts for records in self.splits.values() for record in records]
        first_texts = (training_texts or held_out_texts)[0]
        prompt = self.template.fill(self.template.clean_texts(first_texts))
        label_suffix = f" -> {self.training[0].label}" if self.training else ""
        self.read_log.add(
            f"{len(training_texts):,} training examples. "
            f"The model sees: {prompt[:MAX_SHOWN_PROMPT_CHARACTERS]!r}{label_suffix}"
        )


def get_template_texts(template: Template, path: Path, row: Preference) -> tuple[str, ...]:
    """Return the texts of `row`, from the file `path`, that fill `template`.

    A run's `preferences.jsonl` lists them. Other files give the whole prompt, or a single text.
    """
    texts = row.texts or template.extract_texts(row.prompt) or (row.prompt.strip(),)
    if len(texts) != template.text_count:
        raise InputError(
            f"{path}, line {row.line}: the prompt does not match the template {template.text!r} "
            f"in exactly one way. List its {template.text_count} texts in a column `texts`."
        )
    return tuple(texts)


def is_scored(record: Record) -> bool:
    """Return whether `record` counts in the metrics: it has a label and a text."""
    return bool(record.label) and any(record.texts)
