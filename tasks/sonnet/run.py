"""The sonnet task. `train_language_model` in ../generation/run.py runs it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from data.poems import Poem, read_poems
from data.preferences import Preference, read_preferences
from data.read_log import ReadLog
from data.sources import SONNETS
from data.tables import is_table
from tasks import preferences
from tasks.batches import Example
from tasks.generation.answers import Answers
from tasks.generation.generator import TextGenerator, is_sonnet_model
from tasks.generation.metrics import evaluate_pairs, sample_kl
from tasks.generation.run import train_language_model
from tasks.generation.task import Evaluation, GenerationTask, Models, RoundData, SplitResults
from tasks.generation.tokenization import describe_example, describe_text
from tasks.losses import PAIR
from tasks.options import SonnetOptions
from tasks.preferences import Groups
from tasks.runs.directory import RunDirectory
from tasks.runs.locking import FIRST_STAGE_DIRECTORY
from tasks.runs.run import is_run
from tasks.sonnet import results
from tasks.sonnet.data import SonnetData, find_files, index_poem_prefixes
from tasks.sonnet.generator import SonnetGenerator, parse_opening
from tasks.sonnet.pairs import group_lines_by_poem, load_or_sample_pairs, sample_held_out_poems
from tasks.sonnet.verse.form import compute_form_score

POEMS_FILE = "poems.jsonl"  # a run's training poems, whose words its search uses
PLAIN_SAMPLE_COUNT = 4  # of each dev opening, since one sample is a noisy estimate
# The options that the cross-entropy stage shares with the run. The others take its own defaults.
INHERITED_OPTIONS = (
    *("model", "set", "fine_tune_mode", "data_dir", "train", "dev", "limit", "seed"),
    *("device", "precision", "plain", "cuda_graphs", "compile", "token_budget"),
    *("max_new_tokens", "checkpoint_seconds"),
)


def create_sonnet_task(options: SonnetOptions) -> "Sonnets | Answers":
    """Create the sonnet task, unless nothing connects `options.preferences` with sonnets.

    Such pairs come with no poems, do not continue the bundled ones, and start from a model that
    does not write sonnets. They are trained on as train_text.py would.
    """
    has_poems = options.data_dir or options.train or (options.dev and options.dev.suffix == ".txt")
    if has_poems or not options.preferences:
        return Sonnets(options)
    columns = options.get_preference_columns()
    rows, _ = read_preferences(options.preferences, ReadLog(), options.encoding, columns)
    bundled_prefixes = index_poem_prefixes(read_poems(SONNETS["train"]))
    if all(row.prompt in bundled_prefixes for row in rows):
        return Sonnets(options)
    if is_sonnet_model(options.model):
        saved_poems = Path(options.model) / POEMS_FILE
        return Sonnets(options, saved_poems if saved_poems.is_file() else None)
    options.reject_unused_options(
        "decoding candidates pairs samples plain_samples", "on text that is not sonnets"
    )
    return Answers(options)


class Sonnets(GenerationTask):
    writes_sonnets = True

    def __init__(self, options: SonnetOptions, training_poems: Path | None = None) -> None:
        """Read the files of `options`. `training_poems` replaces the bundled training file."""
        files = find_files(options)
        if training_poems:
            files = files | {"train": training_poems}
        super().__init__(options, files)
        self.options = options
        self.trains_on_pairs = self.loss.is_pairwise and options.epochs > 0
        self.data = SonnetData(options, files, self.encoder, self.read_log)
        for split, poems in self.data.splits.items():
            self.inputs[split] = [poem.text for poem in poems]
        self.latest_dev_samples: list[str] = []
        self.sonnet_generator: SonnetGenerator | None = None

        self.fixed_data: RoundData | None = None  # unless each round samples its own pairs
        if options.preferences:
            origin = f"read from {options.preferences}."
            self.fixed_data = self.build_round_data(self.data.preferences, origin, self.read_log)
        elif options.epochs:
            poem_ids = [self.tokenizer.encode_answer(poem.text) for poem in self.data.training]
            description = describe_text(poem_ids[0], self.tokenizer)
            self.read_log.add(f"{len(poem_ids):,} training poems. {description}")
            if not self.loss.is_pairwise:
                self.fixed_data = RoundData([Example(ids[:1], [ids[1:]]) for ids in poem_ids])

    def run(self) -> RunDirectory:
        return train_language_model(self, self.options)

    def get_starting_model(self, directory: RunDirectory) -> str | Path:
        """A loss without an NLL term starts from a model that was first trained on the poems."""
        options = self.options
        can_start_directly = (
            is_run(options.model) or self.loss.has_nll_term or options.preset == "report"
        )
        if can_start_directly or not self.trains_on_pairs:
            return options.model

        print(f"{options.loss} starts from a cross-entropy model, which is trained first.")
        settings = {name: getattr(options, name) for name in INHERITED_OPTIONS}
        if options.fine_tune_mode == "lora":
            settings["lora_rank"] = options.lora_rank
        if options.train or options.dev or options.data_dir:
            settings["encoding"] = options.encoding
        if any(path and is_table(path) for path in (options.train, options.dev)):
            settings["text_column"] = options.text_column
        stage_options = SonnetOptions(
            **settings, out=directory.path / FIRST_STAGE_DIRECTORY, decoding="plain", resume=True
        )
        return Sonnets(stage_options).run().model

    def prepare(self, policy: TextGenerator, directory: RunDirectory) -> None:
        """Save the training poems, and sample pairs for the dev openings from `policy`."""
        options = self.options
        directory.write_lines(POEMS_FILE, ({"poem": poem.text} for poem in self.data.poems))
        if not self.trains_on_pairs:
            return
        saved_poems = directory.load_or_compute_json(
            "poems-dev", lambda: sample_held_out_poems(self.data.splits["dev"], policy, options)
        )
        poems = [Poem(id=poem_id, lines=tuple(lines)) for poem_id, lines, *_ in saved_poems]
        rows, _ = load_or_sample_pairs("dev", poems, policy, options, directory)
        groups = preferences.group_by_prompt(row for row in rows if row.rejected.strip())
        groups = self.data.encode_pairs(groups, ReadLog(), options.pairs == "lines")
        self.dev_pairs = self.encode_examples(groups, poems, PAIR)

    def build_examples(
        self, round_index: int, policy: TextGenerator, directory: RunDirectory
    ) -> RoundData:
        if self.fixed_data is not None:
            return self.fixed_data
        options = self.options
        cache_name = f"training-{round_index}" if round_index else "training"
        sampler = replace(policy, seed=options.seed + 1000 * round_index)
        poems = self.data.training
        rows, origin = load_or_sample_pairs(cache_name, poems, sampler, options, directory)
        round_log = ReadLog()
        groups = self.data.select_training_pairs(rows, round_log, options.pairs == "lines")
        round_data = self.build_round_data(groups, origin, round_log)
        print("\n".join(round_log.lines))
        return round_data

    def build_round_data(
        self, groups: Groups[Preference], origin: str, read_log: ReadLog
    ) -> RoundData:
        """Turn the tokenised `groups` into examples, and log them with their `origin`."""
        groups = preferences.apply_label_noise(groups, self.options, self.options.seed)
        examples = self.encode_examples(groups, self.data.poems, self.loss.reads)
        read_log.add(preferences.describe_pairs(groups, origin, self.loss))
        if examples:
            read_log.add(describe_example(examples[0], self.tokenizer))
        return RoundData(examples, groups)

    def encode_examples(
        self, groups: Groups[Preference], poems: Sequence[Poem], roles: Sequence[str]
    ) -> list[Example]:
        """Build examples for `roles` from `groups`. Pairs of lines give one for each of `poems`."""
        if self.options.pairs != "lines":
            return self.encoder.build_examples(groups, roles)
        prefix_groups = group_lines_by_poem(groups, poems, self.encoder)
        return self.encoder.build_prefix_examples(prefix_groups, roles)

    def evaluate(self, models: Models) -> Evaluation:
        """The score is the negative NLL, or for a pairwise loss the form score of plain samples."""
        nll = results.compute_ending_nll(models.policy, self.data.splits["dev"])
        if not self.trains_on_pairs:
            return Evaluation(-nll, {"nll": nll})
        self.latest_dev_samples = self.sample_dev_poems(models.policy)
        score = fmean(map(compute_form_score, self.latest_dev_samples))
        return Evaluation(score, {"nll": nll, "form_score": score})

    def evaluate_dev_subset(self, policy: TextGenerator, size: int) -> dict[str, float]:
        poems = self.data.splits["dev"][:size]
        return {"examples": len(poems), "nll": results.compute_ending_nll(policy, poems)}

    def sample_dev_poems(self, policy: TextGenerator, sample_count: int | None = None) -> list[str]:
        """Continue each dev opening `sample_count` times with `policy`, without the search."""
        options = self.options
        default_count = PLAIN_SAMPLE_COUNT if options.compares_lines else options.samples
        openings = [poem.opening for poem in self.data.splits["dev"]]
        return policy.complete_prompts(openings * (sample_count or default_count))

    def get_final_dev_samples(self, policy: TextGenerator) -> list[str]:
        """Return plain samples of `policy` that played no part in selecting it."""
        options = self.options
        had_one_candidate = options.epochs * options.rounds == 1
        if self.latest_dev_samples and had_one_candidate and not options.plain_samples:
            return self.latest_dev_samples
        return self.sample_dev_poems(replace(policy, seed=policy.seed + 1), options.plain_samples)

    def predict(self, split: str, models: Models, directory: RunDirectory) -> SplitResults:
        options = self.options
        policy = models.policy
        poems = self.data.splits[split]
        openings = [poem.opening for poem in poems]  # so that no true ending reaches decoding
        generated = self.complete_openings(openings, policy)
        plain_samples = self.get_final_dev_samples(policy) if split == "dev" else []
        predictions = results.build_predictions(generated, poems, plain_samples)
        numbered_poems = results.format_numbered_poems(generated, poems)
        if self.data.is_course_file(split):
            submission = results.SUBMISSION_HEADER + numbered_poems
            directory.write(f"predictions/{split}-submission.txt", submission)
        if not all(poem.ending for poem in poems):
            return SplitResults({}, predictions)

        metrics: dict[str, Any] = {
            "examples": len(poems),
            **results.compute_poem_metrics(generated, poems, self.data),
            "chrf_no_model": results.compute_baseline_chrf(poems, self.data.poems),
            "nll": results.compute_ending_nll(policy, poems),
        }
        if split != "dev":
            return SplitResults(metrics, predictions)

        print(numbered_poems)
        repeated_poems = poems * (len(plain_samples) // len(poems))
        metrics["plain_sampling"] = results.compute_poem_metrics(
            plain_samples, repeated_poems, self.data
        )
        metrics |= evaluate_pairs(policy, self.dev_pairs, options)
        if self.trains_on_pairs and options.kl_samples:
            metrics["kl"] = sample_kl(policy, models.reference, openings, options.kl_samples)
        report_section = results.build_report_section(generated, poems)
        return SplitResults(metrics, predictions, {"poems": report_section})

    def complete_openings(self, openings: Sequence[str], policy: TextGenerator) -> list[str]:
        """Complete `openings` with `policy`, as `--decoding` says."""
        if self.sonnet_generator is None or self.sonnet_generator.generator is not policy:
            training_poems = [poem.text for poem in self.data.poems]
            self.sonnet_generator = SonnetGenerator(  # kept, since its lexicon is slow to build
                policy, training_poems, self.options.decoding, self.options.candidates
            )
        return self.sonnet_generator.complete_openings(openings)

    def format_prompt(self, text: str) -> str:
        return parse_opening(text)

    def complete_prompt(self, prompt: str, policy: TextGenerator) -> str:
        return self.complete_openings([prompt], policy)[0]
