"""Filter, perturb and weight preference pairs, for text generation and classification alike."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from data import InputError
from data.preferences import Preference
from data.read_log import ReadLog
from tasks.batches import Pair
from tasks.losses import LOSSES, Loss
from tasks.settings import PairSettings

# One list of pairs for each prompt. A `Preference` holds answer texts, and a `Pair` their indices.
type Groups[P: (Preference, Pair)] = list[list[P]]


def group_by_prompt(rows: Iterable[Preference]) -> Groups[Preference]:
    """Group the consecutive `rows` that have the same prompt."""
    return [list(group) for _, group in groupby(rows, key=lambda row: row.prompt)]


def drop_empty_groups[P: (Preference, Pair)](groups: Groups[P]) -> Groups[P]:
    return [group for group in groups if group]


def drop_pairs[P: (Preference, Pair)](
    groups: Groups[P], should_drop: Callable[[P], bool], reason: str, read_log: ReadLog
) -> Groups[P]:
    """Remove pairs from each group and log their count. A group may become empty.

    Args:
        groups: The pairs of each prompt.
        should_drop: Returns True for a pair to remove.
        reason: Completes the log line "Dropped N pairs ...".
        read_log: Receives that line.
    """
    kept_groups = [[pair for pair in group if not should_drop(pair)] for group in groups]
    dropped_count = sum(map(len, groups)) - sum(map(len, kept_groups))
    if not dropped_count:
        return kept_groups
    has_rejected = any(pair.rejected != "" for group in groups for pair in group)
    noun = "pairs" if has_rejected else "examples"
    if not any(kept_groups):
        # The log is not printed after an error, and an earlier step may have dropped most rows.
        message = f"no {noun} are left: the last {dropped_count:,} were dropped as {noun} {reason}."
        raise InputError("\n".join([message, *read_log.lines]))
    read_log.add(f"Dropped {dropped_count:,} {noun} {reason}.")
    return kept_groups


def drop_invalid_pairs(
    rows: Iterable[Preference], read_log: ReadLog, key: Callable[[str], str] = str.strip
) -> Groups[Preference]:
    """Group `rows` by prompt, and drop those with an empty answer or two identical answers.

    A row with `answer_ids` was exported by a run, so its answers are compared exactly as written.

    Args:
        rows: The pairs, with the rows of one prompt next to each other.
        read_log: Receives the counts of dropped rows.
        key: Normalises an answer before it is compared.
    """
    groups = group_by_prompt(rows)
    has_rejected = any(row.rejected for group in groups for row in group)

    def normalize_answers(row: Preference) -> list[str]:
        answers = [row.chosen, row.rejected] if has_rejected else [row.chosen]
        return answers if row.answer_ids else [key(answer) for answer in answers]

    def has_empty_answer(row: Preference) -> bool:
        return "" in normalize_answers(row)

    def has_identical_answers(row: Preference) -> bool:
        return has_rejected and len(set(normalize_answers(row))) == 1

    groups = drop_pairs(groups, has_empty_answer, "with an empty answer", read_log)
    groups = drop_pairs(groups, has_identical_answers, "with identical answers", read_log)
    return drop_empty_groups(groups)


def require_columns(path: Path, rows: Sequence[Preference], loss_name: str) -> None:
    """Refuse the `rows` of `path` if the loss `loss_name` would reduce to another loss on them."""
    loss = LOSSES[loss_name]
    prefix = f"{path}: --loss {loss_name} needs"
    if loss.is_pairwise and not any(row.rejected for row in rows):
        raise InputError(f"{prefix} a rejected answer. For single answers, use ce.")
    if loss.is_pairwise and loss.has_nll_term and not any(row.gold.strip() for row in rows):
        raise InputError(f"{prefix} a `reference` column of gold answers. Without one, use cpo.")
    if loss.ties and not any(row.tie for row in rows):
        raise InputError(f"{prefix} a `tie` column that marks some ties. Without any, use dpo.")


def filter_pairs_for_loss(
    groups: Groups[Preference], loss: Loss, settings: PairSettings, read_log: ReadLog
) -> Groups[Preference]:
    """Keep the pairs of `groups` that `loss` can train on, and count the others in `read_log`.

    `settings.ties_as_clear` keeps all ties.
    """
    if loss.is_pairwise:
        groups = drop_unsupported_ties(groups, loss, settings, read_log)
    elif not settings.ties_as_clear:
        reason = "that are ties with no gold answer (see --ties-as-clear)"
        groups = drop_pairs(groups, lambda row: row.tie and not row.gold, reason, read_log)
    if loss.is_pairwise and loss.has_nll_term:
        reason = "without a gold answer"
        groups = drop_pairs(groups, lambda row: not row.gold.strip(), reason, read_log)
    return drop_empty_groups(groups)


def drop_unsupported_ties[P: (Preference, Pair)](
    groups: Groups[P], loss: Loss, settings: PairSettings, read_log: ReadLog
) -> Groups[P]:
    """Drop the ties of `groups`, unless `loss` models ties or `settings.ties_as_clear` is set."""
    if loss.ties or settings.ties_as_clear:
        return groups
    reason = "that are ties, which this loss cannot use (see --ties-as-clear)"
    return drop_pairs(groups, lambda pair: pair.tie, reason, read_log)


def apply_label_noise[P: (Preference, Pair)](
    groups: Groups[P], settings: PairSettings, seed: int
) -> Groups[P]:
    """Apply `--ties-as-clear` and `--swap`. Gold answers are unchanged.

    Args:
        groups: The pairs of each prompt.
        settings: `swap` is the fraction of pairs whose chosen and rejected answers are exchanged.
        seed: Selects those pairs.
    """
    if not (settings.ties_as_clear or settings.swap):
        return groups
    pair_count = sum(map(len, groups))
    ranks = np.argsort(np.random.default_rng(seed).permutation(pair_count))
    swap_flags = iter(ranks < round(settings.swap * pair_count))

    def perturb_pair(pair: P) -> P:
        if next(swap_flags):
            pair = pair._replace(chosen=pair.rejected, rejected=pair.chosen)
        if settings.ties_as_clear:
            pair = pair._replace(tie=False)
        return pair

    return [[perturb_pair(pair) for pair in group] for group in groups]


def reject_unused_tie_options[P: (Preference, Pair)](
    groups: Groups[P], reject_unused_options: Callable[[str, str], None]
) -> None:
    """Call `reject_unused_options` for each tie option that has no effect on `groups`."""
    if not any(pair.tie for group in groups for pair in group):
        reject_unused_options("ties_as_clear", "without ties")
    if not any({pair.tie for pair in group} == {True, False} for group in groups):
        reject_unused_options("tie_weight", "unless a prompt has both clear and tied pairs")


def normalize_pair_weights(pairs: Sequence[Pair], tie_weight: float) -> list[Pair]:
    """Scale the weights of one prompt's `pairs` to sum to 1, so that all prompts count equally.

    Before scaling, a clear pair has weight 1 and a tie has `tie_weight`.
    """
    weights = [tie_weight if pair.tie else 1.0 for pair in pairs]
    total_weight = sum(weights)
    return [
        pair._replace(weight=weight / total_weight)
        for pair, weight in zip(pairs, weights, strict=True)
    ]


def count_pairs[P: (Preference, Pair)](groups: Groups[P]) -> dict[str, int]:
    """Count the clear and the tied pairs of `groups`, under their keys in metrics.json."""
    tie_count = sum(pair.tie for group in groups for pair in group)
    return {"clear_pairs": sum(map(len, groups)) - tie_count, "tied_pairs": tie_count}


def describe_pairs[P: (Preference, Pair)](groups: Groups[P], origin: str, loss: Loss) -> str:
    """Summarise the training pairs for the user.

    Args:
        groups: The pairs of each prompt, after all filters.
        origin: A sentence that says how they were made.
        loss: The training loss. If it models ties and gets none, the summary has a warning.
    """
    clear_count, tie_count = count_pairs(groups).values()
    lines = [f"Pairs: {origin}", f"Training on {clear_count:,} clear and {tie_count:,} tied pairs."]
    if loss.ties and not tie_count:
        lines.append("Warning: this loss models ties, but trains on no ties here.")
    return "\n".join(lines)


def serialize_preference(row: Preference) -> dict[str, object]:
    """Convert `row` to a line of `preferences.jsonl`, in the schema that `--preferences` reads."""
    answers = {"chosen": row.chosen, "rejected": row.rejected, "reference": row.gold}
    line: dict[str, object] = {"prompt": row.prompt, **answers, "tie": row.tie}
    if row.texts:
        line["texts"] = row.texts
    if row.answer_ids:
        for column, answer in answers.items():
            line[f"{column}_ids"] = list(row.answer_ids.get(answer, []))
    return line
