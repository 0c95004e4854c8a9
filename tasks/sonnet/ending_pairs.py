"""Preference pairs of whole endings of a sonnet, from the model's own samples."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched, combinations

from data.poems import Poem
from data.preferences import Preference
from tasks.generation.generator import TextGenerator
from tasks.losses import LOSSES
from tasks.metrics import compute_chrf
from tasks.options import SonnetOptions
from tasks.sonnet.line_pairs import TIE_KINDS
from tasks.sonnet.verse.form import compute_form_score, measure_form

REJECTED_TEMPERATURE = 1.5  # of the deliberately bad samples in the report's recipe

PairsByKind = dict[str, Preference]  # one poem's pairs, by "clear" or one of TIE_KINDS


def is_tie(kind: str, poem: Poem, better: str, worse: str) -> bool:
    """Return whether two endings of `poem`, ordered by form score, are a tie of this `kind`."""
    if kind == "correct":
        forms = [measure_form(poem.opening + ending) for ending in (better, worse)]
        return all(form.passes_form_test for form in forms)
    if kind == "disagree":
        return compute_chrf([better], [poem.ending]) < compute_chrf([worse], [poem.ending])
    return True  # "closest" accepts any pair, and the closest in score is tried first


def build_ranked_pairs(
    poem: Poem, samples: Sequence[str], tie_kinds: Sequence[str], length_surplus: int = 0
) -> PairsByKind:
    """Return a clear pair of the best and the worst sample by form score, and at most one tie.

    Bad samples tend to be long, and from such pairs DPO mainly learns to stop early. So the
    rejected sample is, if possible, one whose length reduces `length_surplus`.

    Args:
        poem: Its opening is the prompt, and its ending is the gold answer.
        samples: Sampled endings.
        tie_kinds: The kinds of tie to try, in order.
        length_surplus: The characters of the rejected answers so far, minus those of the chosen.
    """
    scores = {text: compute_form_score(poem.opening + text) for text in samples if text.strip()}
    ranked = sorted(scores, key=lambda text: -scores[text])
    if len(ranked) < 2:
        return {}
    pairs: PairsByKind = {}
    best = ranked[0]
    tie_candidates = list(combinations(ranked, 2))
    worse_samples = [text for text in ranked if scores[text] < scores[best]]
    if worse_samples:
        balancing = [
            text for text in worse_samples if (len(text) - len(best)) * length_surplus <= 0
        ]
        rejected = (balancing or worse_samples)[-1]
        pairs["clear"] = Preference(poem.opening, best, rejected, poem.ending)
        tie_candidates.remove((best, rejected))

    tie_candidates.sort(key=lambda pair: scores[pair[0]] - scores[pair[1]])  # the closest first
    for kind in tie_kinds:
        for better, worse in tie_candidates:
            if is_tie(kind, poem, better, worse):
                pairs[kind] = Preference(poem.opening, better, worse, poem.ending, tie=True)
                return pairs
    return pairs


def get_tie_kinds(ties: str, poem_index: int) -> Sequence[str]:
    """With "mixed", try the rare "correct" kind first, and alternate between the other two."""
    if ties != "mixed":
        return [ties]
    return TIE_KINDS if poem_index % 2 else ("correct", "closest")


def sample_ranked_pairs(
    poems: Sequence[Poem], generator: TextGenerator, options: SonnetOptions
) -> list[PairsByKind]:
    samples = generator.sample([poem.opening for poem in poems for _ in range(options.samples)])
    pairs_by_poem = []
    length_surplus = 0
    for index, poem_samples in enumerate(batched(samples, options.samples)):
        tie_kinds = get_tie_kinds(options.ties, index)
        pairs = build_ranked_pairs(poems[index], poem_samples, tie_kinds, length_surplus)
        if "clear" in pairs:
            length_surplus += len(pairs["clear"].rejected) - len(pairs["clear"].chosen)
        pairs_by_poem.append(pairs)
    return pairs_by_poem


def sample_ending_pairs(
    poems: Sequence[Poem], generator: TextGenerator, options: SonnetOptions
) -> tuple[list[Preference], str]:
    """Return the pairs of `--pairs ranked` or `shakespeare`, and how they were made."""
    if options.pairs == "ranked" or LOSSES[options.loss].ties:
        pairs_by_poem = sample_ranked_pairs(poems, generator, options)
    else:
        pairs_by_poem = [{} for _ in poems]

    if options.pairs == "shakespeare":  # ranked samples supply only the ties
        method = f"the true ending, also gold, over a sample at temperature {REJECTED_TEMPERATURE}"
        sampling = replace(generator.sampling, temperature=REJECTED_TEMPERATURE)
        samples = replace(generator, sampling=sampling).sample([poem.opening for poem in poems])
        for pairs, poem, sample in zip(pairs_by_poem, poems, samples, strict=True):
            pairs["clear"] = Preference(poem.opening, poem.ending, sample, poem.ending)
    else:
        method = (
            f"the best of {options.samples} samples by form score over the worst that keeps "
            "lengths even, gold the true ending"
        )

    kind_counts = Counter(kind for pairs in pairs_by_poem for kind in pairs)
    tie_counts = ", ".join(f"{kind_counts[kind]} {kind}" for kind in TIE_KINDS)
    all_pairs = [pair for pairs in pairs_by_poem for pair in pairs.values()]
    return all_pairs, f"{method}. Ties: {tie_counts}."
