"""Whole sonnets for a batch of openings, generated line by line with line_search.py.

Words that an opening makes more likely get a logit bias, which keeps the poem to its subject.
Shapes are written with B poems, N hypotheses, V tokens in the vocabulary and model width W.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched

import numpy as np
import torch
from sacrebleu.metrics import CHRF
from torch import Tensor

from data import InputError
from data.poems import OPENING_LINES, split_verse_lines
from gpt2 import GPT2, Tokenizer
from gpt2.fast.branching import Branches
from gpt2.progress import create_progress_bar
from tasks.sonnet.verse.form import SCHEME
from tasks.sonnet.verse.lexicon import Lexicon
from tasks.sonnet.verse.line_search import CandidateScorer, LineSearch

MAX_BEAM_SIZE = 16  # more candidates are divided among several independent searches
MAX_LINE_TOKENS = 18
EXTRA_LINE_TOKENS = 4  # for the terminator and the newline, and since a line is tokenised again
MAX_HYPOTHESES_ON_CPU = 192  # in one forward pass
MAX_HYPOTHESES_ON_GPU = 512  # more, because the kernel launches take the same time for any number
SUBJECT_BIAS_SCALE = 1.5  # per nat of PMI; a higher value makes a line a list of synonyms
MAX_PMI = 4.0  # so that no word's bias outweighs the grammar
BASELINE_OPENING_COUNT = 8  # training openings that estimate a word's marginal probability
# Verse without a particular subject, with positions for nouns, verbs and adjectives.
PROBE_TEXT = "And in the night, when all my thoughts of thee\nAre like a song, I see thy face and"


@dataclass
class PartialSonnet:
    """A poem that is being generated.

    It has its own random generator, so the rest of the batch affects only rounding. In bf16, that
    can still change the poem.
    """

    lines: list[str]
    logit_bias: Tensor  # (V,)
    rng: np.random.Generator
    failed_line_count: int = 0  # lines for which no hypothesis was terminated


@dataclass
class ConstrainedBeamSearch:
    model: GPT2
    tokenizer: Tokenizer
    lexicon: Lexicon

    @torch.no_grad()
    def generate_sonnets(self, openings: Sequence[str], candidates: int, seed: int) -> list[str]:
        """Return a poem of 14 lines for each opening, the opening included.

        Args:
            openings: The first lines of each poem.
            candidates: The total beam size for one opening. Above MAX_BEAM_SIZE, several poems are
                generated, and one is selected by minimum Bayes risk.
            seed: Seeds the noise, together with the text of the opening.
        """
        self.model.eval()
        poems_per_opening = math.ceil(candidates / MAX_BEAM_SIZE)
        beam_size = max(2, candidates // poems_per_opening)
        sonnets = []
        for opening in openings:
            lines = split_verse_lines(opening)
            logit_bias = self.compute_subject_bias(lines)
            opening_bytes = "\n".join(lines).encode(errors="replace")
            for poem_index in range(poems_per_opening):
                rng = np.random.default_rng([seed, poem_index, *opening_bytes])
                sonnets.append(PartialSonnet(list(lines), logit_bias, rng))

        line_count = sum(max(0, len(SCHEME) - len(sonnet.lines)) for sonnet in sonnets)
        with create_progress_bar("beam search", line_count, "line") as progress:
            for batch in self.create_batches(sonnets, beam_size):
                self.complete_batch(batch, beam_size, progress.update)
        failed_line_count = sum(sonnet.failed_line_count for sonnet in sonnets)
        if failed_line_count:
            print(
                f"The search could not finish {failed_line_count} of {line_count} lines within its "
                f"constraints, so they are incomplete. Increase --candidates (now {candidates}), "
                "or use a trained model.",
                file=sys.stderr,
            )
        poems = ["\n".join(sonnet.lines) for sonnet in sonnets]
        return [select_minimum_bayes_risk(group) for group in batched(poems, poems_per_opening)]

    def create_batches(
        self, sonnets: Sequence[PartialSonnet], beam_size: int
    ) -> list[Sequence[PartialSonnet]]:
        """Batch the incomplete poems so that all poems of a batch have the same line count."""
        is_cpu = self.model.device.type == "cpu"
        max_hypotheses = MAX_HYPOTHESES_ON_CPU if is_cpu else MAX_HYPOTHESES_ON_GPU
        batches: list[Sequence[PartialSonnet]] = []
        for line_count in range(1, len(SCHEME)):
            group = [sonnet for sonnet in sonnets if len(sonnet.lines) == line_count]
            batches += batched(group, max_hypotheses // beam_size)
        return batches

    def compute_probe_logps(self, lines: Sequence[str]) -> Tensor:
        """Return (V,): log-probabilities from the mean logits over PROBE_TEXT after `lines`."""
        probe_ids = self.tokenizer.encode(PROBE_TEXT)
        ids = self.tokenizer.encode("\n".join(lines) + "\n") + probe_ids
        ids = ids[-self.model.config.context :]
        hidden = self.model(torch.tensor([ids], device=self.model.device))  # (1, T, W)
        # The head is linear, so the mean hidden state gives the mean logits.
        mean_hidden = hidden[:, -len(probe_ids) :].mean(dim=1)  # (1, W)
        logits = self.model.logits(mean_hidden)[0, : len(self.tokenizer)]
        return logits.log_softmax(dim=0).cpu()

    @cached_property
    def baseline_logps(self) -> Tensor:
        """(V,): the mean of `compute_probe_logps` over evenly spaced training openings."""
        poems = self.lexicon.training_poems
        stride = math.ceil(len(poems) / BASELINE_OPENING_COUNT)
        openings = [split_verse_lines(poem)[:OPENING_LINES] for poem in poems[::stride]]
        return torch.stack([self.compute_probe_logps(lines) for lines in openings]).mean(dim=0)

    def compute_subject_bias(self, opening_lines: Sequence[str]) -> Tensor:
        """Return (V,): a logit bias for content words, by their PMI with the opening.

        The pointwise mutual information is how much more likely a word is after this opening than
        after others. An opening about mourners raises "weep", and one about a mortgage "debt".
        """
        pmi = self.compute_probe_logps(opening_lines) - self.baseline_logps
        ids_by_stem = self.lexicon.content_ids_by_stem
        content_ids = [token_id for ids in ids_by_stem.values() for token_id in ids]
        logit_bias = torch.zeros_like(pmi)
        logit_bias[content_ids] = SUBJECT_BIAS_SCALE * pmi[content_ids].clamp(0, MAX_PMI)
        return logit_bias

    def complete_batch(
        self,
        sonnets: Sequence[PartialSonnet],
        beam_size: int,
        update_progress: Callable[[int], object],
    ) -> None:
        """Append lines to `sonnets`, in place, until they have 14."""
        new_ids = [self.tokenizer.encode("\n".join(sonnet.lines) + "\n") for sonnet in sonnets]
        opening_length = max(map(len, new_ids))
        missing_line_count = len(SCHEME) - len(sonnets[0].lines)
        ending_length = missing_line_count * (MAX_LINE_TOKENS + EXTRA_LINE_TOKENS)
        if opening_length + ending_length > self.model.config.context:
            raise InputError(
                f"an opening has {opening_length} tokens and its {missing_line_count} remaining "
                f"lines need up to {ending_length}, but the model's context is "
                f"{self.model.config.context} tokens"
            )
        capacity = opening_length + ending_length + beam_size * MAX_LINE_TOKENS
        branches = Branches(self.model, len(sonnets), capacity)
        for _ in range(missing_line_count):
            searches = [
                LineSearch(self.lexicon, sonnet.lines, sonnet.logit_bias, sonnet.rng, beam_size)
                for sonnet in sonnets
            ]
            self.run_searches(searches, branches, branches.extend(new_ids))
            for sonnet, search in zip(sonnets, searches, strict=True):
                sonnet.lines.append(search.best_line)
                if not search.best_terminated.text:
                    sonnet.failed_line_count += 1
            new_ids = [self.tokenizer.encode(sonnet.lines[-1] + "\n") for sonnet in sonnets]
            update_progress(len(sonnets))

    def run_searches(
        self, searches: Sequence[LineSearch], branches: Branches, hidden: Tensor
    ) -> None:
        """Run B searches together. `hidden` (B, W) is the state at the start of each line."""
        scorer = CandidateScorer(searches, hidden.device)
        for _ in range(MAX_LINE_TOKENS):
            logits = self.model.logits(hidden)[:, : len(self.tokenizer)]  # (N, V)
            all_candidates = scorer.select_candidates(logits.log_softmax(dim=-1))
            for search, candidates in zip(searches, all_candidates, strict=True):
                if search.beam:
                    search.step(candidates)
            extensions = [
                [(hypothesis.parent_index, hypothesis.last_token_id) for hypothesis in search.beam]
                for search in searches
            ]
            if not any(extensions):
                return
            hidden = branches.grow(extensions)  # (N, W)


def select_minimum_bayes_risk(poems: Sequence[str]) -> str:
    """Return the poem with the highest total chrF when each of `poems` is the reference in turn."""
    chrf = CHRF()

    def compute_total_chrf(poem: str) -> float:
        return sum(chrf.sentence_score(poem, [reference]).score for reference in poems)

    return max(poems, key=compute_total_chrf)
