"""A stochastic beam search for one line of a sonnet, under constraints of metre and rhyme.

Each step extends every hypothesis by one token. A hypothesis with seven or more syllables may
also be finished with an end word. One step later, the probability that the line terminates there
is added to its score. So a rhyme is chosen only where the model finds that word likely, and also
finds it a likely end of the line.

The constraints are slow Python code. So `CandidateScorer` first selects a few candidate tokens for
each hypothesis on the device, and only those with the best estimated scores are checked.

Shapes are written with B searches, N hypotheses, V tokens in the vocabulary and E end words.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tasks.sonnet.verse.form import TARGET_SYLLABLES
from tasks.sonnet.verse.lexicon import TERMINATORS, Lexicon
from tasks.sonnet.verse.rules import LENGTH_PENALTIES, LineConstraints

TOP_K_TOKENS = 24  # candidate next tokens for each hypothesis
TOP_K_END_WORDS = 3  # candidate end words for each hypothesis
EXPANSION_FACTOR = 1.5  # valid extensions that are scored exactly, for each slot of the beam
MIN_SYLLABLES_BEFORE_END_WORD = 7
# Bonuses, in nats, make hypotheses of different lengths comparable. With the syllable bonus alone,
# the search would favour long Latinate words, which fill a line in fewer tokens than short ones.
SYLLABLE_BONUS = 1.2
OVERLAP_BONUS = 1.0  # a higher value raises chrF, through longer lines of more common words
ESTIMATED_OVERLAP_PER_LETTER = 0.45  # ranks candidates before their exact overlap is computed
GUMBEL_NOISE_SCALE = 0.6  # 0 is deterministic beam search, and 1 is close to sampling
SIBLING_PENALTY = 0.7  # per better hypothesis with the same parent; a diverse beam has more rhymes
TERMINATOR_WEIGHT = 1.5  # of log P(the line ends here), the best sign of a grammatical line
EMPTY_LINE = "..."  # the result if no first token satisfies the constraints

get_score = attrgetter("score")


class BeamHypothesis(NamedTuple):
    text: str = ""
    logp: float = 0.0  # cumulative, with the noise, the logit bias and the overlap bonus
    score: float = 0.0  # `logp` plus the syllable bonus, minus the penalties
    syllable_count: int = 0
    is_finished: bool = False  # it has its end word, and lacks only its terminator
    parent_index: int = 0  # in the previous step's beam
    last_token_id: int = 0


class Candidates(NamedTuple):
    """The best continuations of each of a search's N hypotheses."""

    token_logps: np.ndarray  # (N, TOP_K_TOKENS), with the logit bias
    token_ids: np.ndarray  # (N, TOP_K_TOKENS)
    end_word_logps: np.ndarray  # (N, TOP_K_END_WORDS), also minus the rhyme and length penalties
    end_word_ids: np.ndarray  # (N, TOP_K_END_WORDS)
    terminator_logps: np.ndarray  # (N, terminators)


class LineSearch:
    """The beam search for one line.

    Args:
        lexicon: The lookup tables over the vocabulary.
        previous_lines: The poem so far.
        logit_bias: (V,), added to the log-probabilities to favour the opening's subject.
        rng: The source of the Gumbel noise.
        beam_size: The number of hypotheses that are kept after each step.
    """

    def __init__(
        self,
        lexicon: Lexicon,
        previous_lines: Sequence[str],
        logit_bias: Tensor,
        rng: np.random.Generator,
        beam_size: int,
    ) -> None:
        self.lexicon = lexicon
        self.rng = rng
        self.beam_size = beam_size
        self.constraints = LineConstraints(lexicon, previous_lines)
        self.logit_bias = self.constraints.clear_bias_of_used_words(logit_bias)
        self.beam = [BeamHypothesis()]
        self.best_terminated = BeamHypothesis(score=-math.inf)
        self.longest = BeamHypothesis()

    @property
    def best_line(self) -> str:
        """The best terminated line. If there is none, as with an untrained model, the longest."""
        return self.best_terminated.text or self.longest.text or EMPTY_LINE

    def step(self, candidates: Candidates) -> None:
        """Terminate the finished hypotheses, and replace the beam with extensions of the others."""
        for hypothesis, logps in zip(self.beam, candidates.terminator_logps, strict=True):
            if hypothesis.is_finished:
                terminated = self.append_terminator(hypothesis, logps)
                self.best_terminated = max(self.best_terminated, terminated, key=get_score)

        noise = GUMBEL_NOISE_SCALE * self.rng.gumbel(size=candidates.token_logps.shape)
        extensions = self.iterate_extensions(
            candidates.token_logps + noise, candidates.token_ids, is_finished=False
        )
        unfinished = list(islice(extensions, round(EXPANSION_FACTOR * self.beam_size)))

        # Finished hypotheses include the rhyme penalty and unfinished ones do not, so each group
        # gets its own share of `beam_size`.
        finished_slots = max(self.beam_size // 3, self.beam_size - len(unfinished), 1)
        extensions = self.iterate_extensions(
            candidates.end_word_logps, candidates.end_word_ids, is_finished=True
        )
        finished = list(islice(extensions, round(EXPANSION_FACTOR * finished_slots)))
        finished = sorted(finished, key=get_score, reverse=True)[:finished_slots]
        unfinished = rank_with_sibling_penalty(unfinished)[: self.beam_size - len(finished)]

        self.beam = finished + unfinished
        self.longest = max([self.longest, *self.beam], key=attrgetter("syllable_count"))

    def iterate_extensions(
        self, logps: np.ndarray, token_ids: np.ndarray, is_finished: bool
    ) -> Iterator[BeamHypothesis]:
        """Yield the valid extensions that outscore `best_terminated`, by descending estimate.

        `logps` and `token_ids` are (N, k). `is_finished` says whether the tokens are end words.
        """
        estimates = self.estimate_scores(logps, token_ids, is_finished)  # (N, k)
        # One syllable's bonus is the tolerance for the error of the estimate.
        is_promising = estimates + SYLLABLE_BONUS > self.best_terminated.score
        if not is_finished:
            sibling_ranks = (-estimates).argsort(axis=1).argsort(axis=1)
            estimates -= SIBLING_PENALTY * sibling_ranks
        order = (-estimates[is_promising]).argsort()
        parent_indices, _ = is_promising.nonzero()
        for parent_index, token_id, logp in zip(
            parent_indices[order].tolist(),
            token_ids[is_promising][order].tolist(),
            logps[is_promising][order].tolist(),
            strict=True,
        ):
            extension = self.append_token(parent_index, token_id, logp, is_finished)
            if extension is not None and extension.score > self.best_terminated.score:
                yield extension

    def estimate_scores(
        self, logps: np.ndarray, token_ids: np.ndarray, is_finished: bool
    ) -> np.ndarray:
        """Return (N, k): each extension's score from lookup tables, without its word penalties."""
        parent_scores = np.array(
            [[-math.inf if parent.is_finished else parent.score] for parent in self.beam]
        )  # (N, 1)
        parent_syllables = np.array([[parent.syllable_count] for parent in self.beam])  # (N, 1)
        if is_finished:
            added_syllables = TARGET_SYLLABLES - parent_syllables
        else:
            added_syllables = self.lexicon.token_syllables[token_ids]
        overlap = ESTIMATED_OVERLAP_PER_LETTER * self.lexicon.token_lengths[token_ids]
        scores = parent_scores + logps + SYLLABLE_BONUS * added_syllables + OVERLAP_BONUS * overlap
        if not is_finished:  # the end word needs at least one syllable
            scores[parent_syllables + added_syllables >= TARGET_SYLLABLES] = -math.inf
        return scores

    def append_token(
        self, parent_index: int, token_id: int, token_logp: float, is_finished: bool
    ) -> BeamHypothesis | None:
        """Return the extension with its exact score, or None if it violates a hard constraint."""
        parent = self.beam[parent_index]
        token_text = self.lexicon.token_texts[token_id]
        text = parent.text + token_text
        penalty, syllable_count = self.constraints.evaluate_text(text, is_finished)
        if penalty == math.inf or (syllable_count >= TARGET_SYLLABLES and not is_finished):
            return None
        overlap = self.constraints.overlap.compute_gain(parent.text, token_text)
        logp = parent.logp + OVERLAP_BONUS * overlap + token_logp
        # All finished lines get the same bonus, so only LENGTH_PENALTIES ranks their lengths.
        rewarded_syllables = TARGET_SYLLABLES if is_finished else syllable_count
        score = logp - penalty + SYLLABLE_BONUS * rewarded_syllables
        return BeamHypothesis(
            text, logp, score, syllable_count, is_finished, parent_index, token_id
        )

    def append_terminator(self, hypothesis: BeamHypothesis, logps: np.ndarray) -> BeamHypothesis:
        """Append the likeliest of `TERMINATORS`, by `logps`. The last line must end a sentence."""
        start = TERMINATORS.index(".") if self.constraints.is_last_line else 0
        allowed_logps = logps[start:]
        terminator = TERMINATORS[start + int(allowed_logps.argmax())]
        termination_logp = float(np.logaddexp.reduce(allowed_logps))
        return hypothesis._replace(
            text=hypothesis.text + terminator.strip(),
            score=hypothesis.score + TERMINATOR_WEIGHT * termination_logp,
        )


def rank_with_sibling_penalty(hypotheses: Sequence[BeamHypothesis]) -> list[BeamHypothesis]:
    """Sort by descending score, minus SIBLING_PENALTY times the rank among a parent's children."""
    sibling_counts: Counter[int] = Counter()
    penalized = []
    for hypothesis in sorted(hypotheses, key=get_score, reverse=True):
        sibling_counts[hypothesis.parent_index] += 1
        penalty = SIBLING_PENALTY * sibling_counts[hypothesis.parent_index]
        penalized.append((hypothesis.score - penalty, hypothesis))
    penalized.sort(key=lambda item: item[0], reverse=True)
    return [hypothesis for _, hypothesis in penalized]


def build_length_penalties(end_word_syllables: Tensor) -> Tensor:
    """Return (TARGET_SYLLABLES, E): the penalty by syllables so far, and by end word."""
    syllables_so_far = torch.arange(TARGET_SYLLABLES)[:, None]
    line_syllables = syllables_so_far + end_word_syllables
    penalties = torch.full(line_syllables.shape, math.inf)
    for syllable_count, penalty in LENGTH_PENALTIES.items():
        penalties[line_syllables == syllable_count] = penalty
    penalties[:MIN_SYLLABLES_BEFORE_END_WORD] = math.inf
    return penalties


class CandidateScorer:
    """Selects the `Candidates` of B searches at once, on the device."""

    def __init__(self, searches: Sequence[LineSearch], device: torch.device) -> None:
        lexicon = searches[0].lexicon
        self.searches = searches
        self.end_word_ids = lexicon.end_word_ids.to(device)  # (E,)
        self.terminator_ids = torch.tensor(lexicon.terminator_ids, device=device)
        self.length_penalties = build_length_penalties(lexicon.end_word_syllables).to(device)

        logit_bias = torch.stack([search.logit_bias for search in searches]).to(device)  # (B, V)
        penalties = torch.stack([search.constraints.end_word_penalties for search in searches])
        self.token_bias = logit_bias.where(lexicon.is_allowed.to(device), -torch.inf)  # (B, V)
        self.end_word_bias = logit_bias[:, self.end_word_ids] - penalties.to(device)  # (B, E)

    def select_candidates(self, logps: Tensor) -> Iterator[Candidates]:
        """Yield each search's candidates, from `logps` (N, V) of all the beams, concatenated."""
        rows = [
            (search_index, min(hypothesis.syllable_count, TARGET_SYLLABLES - 1))
            for search_index, search in enumerate(self.searches)
            for hypothesis in search.beam
        ]
        search_indices, syllable_counts = torch.tensor(rows, device=logps.device).T  # each (N,)

        top_tokens = (logps + self.token_bias[search_indices]).topk(TOP_K_TOKENS)
        end_word_logps = logps.index_select(1, self.end_word_ids)  # (N, E)
        end_word_logps = end_word_logps + self.end_word_bias[search_indices]
        end_word_logps = end_word_logps - self.length_penalties[syllable_counts]
        top_end_words = end_word_logps.topk(min(TOP_K_END_WORDS, len(self.end_word_ids)))

        all_candidates = Candidates(
            token_logps=top_tokens.values.cpu().numpy(),
            token_ids=top_tokens.indices.cpu().numpy(),
            end_word_logps=top_end_words.values.cpu().numpy(),
            end_word_ids=self.end_word_ids[top_end_words.indices].cpu().numpy(),
            terminator_logps=logps[:, self.terminator_ids].cpu().numpy(),
        )
        beam_sizes = [len(search.beam) for search in self.searches]  # before a step changes them
        start = 0
        for beam_size in beam_sizes:
            yield Candidates(*(field[start : start + beam_size] for field in all_candidates))
            start += beam_size
