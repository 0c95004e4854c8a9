"""Steer a model with a reward: sample answers, rank them, train on the ranking, and repeat."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from data.preferences import Preference
from data.sampling import log_overlap, sample_subset, split_off_dev
from data.sources import BUNDLED
from tasks import preferences
from tasks.generation import ranking
from tasks.generation.generator import TextGenerator, load_prompt_format
from tasks.generation.metrics import estimate_kl
from tasks.generation.ranking import Sample
from tasks.generation.report import compare_answers
from tasks.generation.rewards import Prompt, RewardError, load_reward
from tasks.generation.run import train_language_model
from tasks.generation.task import Evaluation, GenerationTask, Models, RoundData, SplitResults
from tasks.generation.tokenization import describe_example, describe_text
from tasks.metrics import compute_distinct_ngram_ratio
from tasks.options import TextOptions
from tasks.preferences import Groups
from tasks.runs.directory import RunDirectory
from tasks.text.prompt_files import check_prompt_lengths, drop_duplicate_prompts, read_prompt_file

DEMO_PROMPTS = BUNDLED / "demo-prompts.txt"
DEMO_REWARD = f"{Path(__file__).with_name('example_rewards.py')}:positive"
MAX_DEV_PROMPTS = 128  # of a dev set that is split off
EPOCH_SAMPLE_COUNT = 2  # answers to each dev prompt after an epoch
FINAL_SAMPLE_COUNT = 4  # and at the end
PRINTED_PROMPT_COUNT = 4
# Each run has its own range of sampling seeds: rounds use its first half, evaluations its second.
SEEDS_PER_RUN = 10_000


class SampleGroup(NamedTuple):
    """The `--samples` answers to one prompt, with their rewards."""

    prompt: str
    samples: list[Sample]


class Steering(GenerationTask):
    """Each round samples answers with `sample_round`, and ranks them with `select_pairs`.

    Attributes:
        rewards: `--reward`, then `--second-reward` if it was given.
        training_prompts: The distinct training prompts.
        held_out: The rows of "dev" and "test".
    """

    def __init__(self, options: TextOptions) -> None:
        """Load the rewards and read the prompts that `options` names."""
        super().__init__(options, {"prompts": DEMO_PROMPTS} | options.get_user_files())
        options.reject_unused_options("text_column", "on steering (see --prompt-column)")
        self.options = options
        self.rewards = [load_reward(options.reward or DEMO_REWARD)]
        if options.second_reward:
            self.rewards.append(load_reward(options.second_reward))
        self.reward_hashes = [reward.sha256 for reward in self.rewards]

        self.held_out: dict[str, list[Prompt]] = {}
        known_format = load_prompt_format(options.model)
        for role, path in self.files.items():  # "prompts" is first, and fixes the format
            self.held_out[role], known_format = read_prompt_file(
                path, options, self.rewards, known_format, self.read_log
            )
            check_prompt_lengths(path, self.held_out[role], self.tokenizer, self.config.context)
            self.prompt_format = known_format
        prompts = [prompt for prompt in self.held_out.pop("prompts") if prompt.text]
        if "dev" not in self.held_out:
            self.held_out["dev"], prompts = split_off_dev(
                prompts,
                self.files["prompts"],
                self.read_log,
                keys=lambda prompt: [prompt.text],
                max_size=MAX_DEV_PROMPTS,
            )
        prompts = drop_duplicate_prompts(prompts)
        self.training_prompts, _ = sample_subset(prompts, options.limit, options.seed)

        training_texts = [prompt.text for prompt in self.training_prompts]
        for split, rows in self.held_out.items():
            log_overlap(training_texts, [row.text for row in rows], split, self.read_log)
            self.inputs[split] = [(row.id, row.text) for row in rows]
            if any(row.columns for row in rows):
                self.answers[split] = [row.columns for row in rows]
        if options.demo:
            self.read_log.add("The demo's prompts and word lists are model-written.")
        description = describe_text(self.tokenizer.encode_prompt(training_texts[0]), self.tokenizer)
        self.read_log.add(f"Reward: {self.rewards[0].name}. {description}")

    def run(self) -> RunDirectory:
        """Train, and return the run's directory."""
        return train_language_model(self, self.options)

    def build_examples(
        self, round_index: int, policy: TextGenerator, directory: RunDirectory
    ) -> RoundData:
        """Sample round `round_index` from `policy`, cache it in `directory`, and make examples."""
        sample_groups = self.sample_round(round_index, policy, directory)
        pairs = self.select_pairs(sample_groups)
        examples = self.encoder.build_examples(pairs, self.loss.reads)
        print(preferences.describe_pairs(pairs, self.describe_selection(round_index), self.loss))
        if examples:
            print(describe_example(examples[0], self.tokenizer))
        return RoundData(examples, pairs)

    def sample_round(
        self, round_index: int, policy: TextGenerator, directory: RunDirectory
    ) -> list[SampleGroup]:
        """Sample `--samples` answers to each of a round's prompts, and score them.

        Args:
            round_index: Counts from 0. It selects the prompts and the sampling seed.
            policy: The model as trained so far.
            directory: Gets samples.jsonl, and caches the samples and rewards for a resumed run.
        """
        options = self.options
        round_prompts = self.select_prompts(round_index)
        prompts = [prompt for prompt in round_prompts for _ in range(options.samples)]
        texts = [prompt.text for prompt in prompts]
        sampler = replace(policy, seed=options.seed * SEEDS_PER_RUN + 1 + round_index)
        answer_ids = directory.load_or_compute_json(
            f"samples-{round_index}", lambda: sampler.sample_ids(texts)
        )
        answers = [self.tokenizer.decode_answer(ids) for ids in answer_ids]
        rows = [{"prompt": p, "answer": a} for p, a in zip(texts, answers, strict=True)]
        directory.write_round("samples.jsonl", rows, round_index)  # now, in case a reward fails

        reward_lists = directory.load_or_compute_json(
            f"rewards-{round_index}", lambda: self.compute_rewards(prompts, answers, policy)
        )
        samples = []
        for row, ids, *rewards in zip(rows, answer_ids, *reward_lists, strict=True):
            row["rewards"] = rewards
            second_reward = rewards[1] if options.second_reward else 0.0
            samples.append(Sample(self.tokenizer.decode(ids), rewards[0], second_reward, ids))
        directory.write_round("samples.jsonl", rows, round_index)
        return [
            SampleGroup(prompt.text, list(group))
            for prompt, group in zip(round_prompts, batched(samples, options.samples), strict=True)
        ]

    def select_prompts(self, round_index: int) -> list[Prompt]:
        """Return the prompts of round `round_index`: the next ones in a shuffled, cyclic order."""
        prompt_count = len(self.training_prompts)
        order = np.random.default_rng(self.options.seed).permutation(prompt_count)
        round_size = min(self.options.prompts_per_round, prompt_count)
        positions = range(round_index * round_size, (round_index + 1) * round_size)
        return [self.training_prompts[order[position % prompt_count]] for position in positions]

    def compute_rewards(
        self, prompts: Sequence[Prompt], answers: Sequence[str], policy: TextGenerator
    ) -> list[list[float]]:
        """Return one list for each reward, with its score of each of `answers` to `prompts`.

        A classifier runs on the device of `policy`.
        """
        try:
            return [
                reward.score(prompts, answers, policy.scorer.runtime) for reward in self.rewards
            ]
        except RewardError as error:
            advice = "The samples are kept in samples.jsonl. Fix the reward, and add --resume."
            raise RewardError(f"{error} {advice}") from error

    def select_pairs(self, sample_groups: Sequence[SampleGroup]) -> Groups[Preference]:
        """Select at most one clear pair and one tie from each of `sample_groups`."""
        options = self.options
        groups = []
        for prompt, samples in sample_groups:
            ranked = ranking.rank_samples(samples)
            pairs = [ranking.select_clear_pair(prompt, ranked, options.triples)]
            if self.uses_ties:
                tie = ranking.select_tied_pair(prompt, ranked, options.ties, options.success_above)
                pairs.append(tie)
            groups.append([pair for pair in pairs if pair is not None])
        groups = preferences.drop_empty_groups(groups)
        return preferences.apply_label_noise(groups, options, options.seed)

    @property
    def uses_ties(self) -> bool:
        return self.loss.ties or self.options.ties_as_clear

    def describe_selection(self, round_index: int) -> str:
        """Say how `select_pairs` chose the pairs of round `round_index`."""
        if self.options.triples:
            clear = "the best as gold, and the second over the worst"
        elif not self.loss.is_pairwise:
            clear = "the best as gold"
        elif self.loss.has_nll_term:
            clear = "the best as gold, and also over the worst"
        else:
            clear = "the best over the worst"
        ties = ranking.TIE_DESCRIPTIONS[self.options.ties] if self.uses_ties else "none"
        return f"round {round_index + 1}; of {self.options.samples} samples, {clear}. Ties: {ties}."

    def evaluate(self, models: Models) -> Evaluation:
        """The score is the mean reward of `models.policy` on the dev prompts."""
        metrics, _ = self.evaluate_samples(
            "dev", EPOCH_SAMPLE_COUNT, models.policy, models.reference
        )
        return Evaluation(metrics["reward"], metrics)

    def evaluate_dev_subset(self, policy: TextGenerator, size: int) -> dict[str, float]:
        """Return the mean reward of one answer of `policy` to each of `size` dev prompts."""
        dev_prompts = [prompt for prompt in self.held_out["dev"] if prompt.text]
        prompts, _ = sample_subset(dev_prompts, size, seed=0)
        answers = policy.sample([prompt.text for prompt in prompts])
        rewards = self.compute_rewards(prompts, answers, policy)[0]
        return {"examples": len(prompts), "reward": fmean(rewards)}

    def predict(self, split: str, models: Models, directory: RunDirectory) -> SplitResults:
        """Evaluate both `models` on `split`. Nothing is written to `directory`.

        The samples are new, since those that selected the best epoch would bias the reward upwards.
        """
        start_metrics, _ = self.evaluate_samples(split, FINAL_SAMPLE_COUNT, models.reference)
        metrics, predictions = self.evaluate_samples(
            split, FINAL_SAMPLE_COUNT, models.policy, models.reference
        )
        metrics = {"examples": len(predictions)} | metrics
        metrics |= {f"start_{name}": value for name, value in start_metrics.items()}
        if split != "dev":
            return SplitResults(metrics, predictions)

        texts = [prompt.text for prompt in self.held_out["dev"] if prompt.text]
        answers = compare_answers(models.policy, models.reference, texts)
        for row in answers[:PRINTED_PROMPT_COUNT]:
            before = "".join(text for text, _, _ in row["before"])
            after = "".join(text for text, _, _ in row["after"])
            print(f"\n{row['prompt'][-200:]}\n  before: {before!r}\n  after:  {after!r}")
        print()
        return SplitResults(metrics, predictions, {"answers": answers})

    def evaluate_samples(
        self,
        split: str,
        sample_count: int,
        generator: TextGenerator,
        reference: TextGenerator | None = None,
    ) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """Sample and score answers to the prompts of a held-out split.

        Args:
            split: "dev" or "test".
            sample_count: The number of answers to each prompt.
            generator: The model to sample from.
            reference: If given, the metrics include the KL from `generator` to this model.

        Returns:
            The metrics, and one prediction for each row of the split.
        """
        rows = self.held_out[split]
        prompts = [row for row in rows if row.text for _ in range(sample_count)]
        texts = [prompt.text for prompt in prompts]
        seed = generator.seed * SEEDS_PER_RUN + SEEDS_PER_RUN // 2 + sample_count
        answer_ids = replace(generator, seed=seed).sample_ids(texts)
        answers = [self.tokenizer.decode_answer(ids) for ids in answer_ids]
        reward_lists = self.compute_rewards(prompts, answers, generator)
        rewards = reward_lists[0]

        metrics = {
            "reward": fmean(rewards),
            "success": fmean(reward > self.options.success_above for reward in rewards),
        }
        if self.options.second_reward:
            metrics["second_reward"] = fmean(reward_lists[1])
        if reference is not None:
            metrics["kl"] = estimate_kl(generator, reference, texts, answer_ids)
        word_lists = [answer.lower().split() for answer in answers]
        metrics["distinct_triples"] = compute_distinct_ngram_ratio(word_lists, 3)

        predictions = []
        start = 0
        for row in rows:
            end = start + sample_count if row.text else start  # an empty row has no samples
            predictions.append(
                {
                    "id": row.id,
                    "prediction": row.text + answers[start] if row.text else None,
                    "samples": answers[start:end],
                    "rewards": rewards[start:end],
                }
            )
            start = end
        return metrics, predictions
