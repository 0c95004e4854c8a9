"""Turn preferences between texts into the examples of token ids that the trainer takes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from data.preferences import Preference
from data.read_log import ReadLog, format_count
from gpt2 import Tokenizer
from gpt2.tokenizer import END_OF_TEXT
from tasks import preferences
from tasks.batches import ABSENT, Example, Pair
from tasks.preferences import Groups

MAX_PAIRS_PER_EXAMPLE = 4  # bounds the number of tokens that follow one copy of a prompt
MAX_PROMPT_CHARACTERS = 600  # shown by `describe_example`
MAX_ANSWER_CHARACTERS = 200


class SharedPrefixGroup(NamedTuple):
    """The rows of one example. Each row's prompt is `ids` or a prefix of it."""

    ids: Sequence[int]
    rows: Sequence[Preference]
    prompt_lengths: Mapping[str, int] = {}  # in tokens, by prompt; empty if each is all of `ids`


@dataclass(frozen=True)
class PreferenceTokenizer:
    """Tokenises preferences. It needs no weights, so files are validated before the model loads.

    Attributes:
        tokenizer: The model's tokenizer.
        context: The maximum number of tokens in a prompt and an answer together.
        tie_weight: The weight of a tie, relative to a clear pair of the same prompt.
        skips_equal_mismatched: KTO's mismatched answer is the next different one, not the next.
    """

    tokenizer: Tokenizer
    context: int
    tie_weight: float = 1.0
    skips_equal_mismatched: bool = True

    def encode_pairs(
        self,
        groups: Groups[Preference],
        read_log: ReadLog,
        encode_answer: Callable[[str], list[int]] | None = None,
    ) -> Groups[Preference]:
        """Fill in each row's `answer_ids`, and drop the rows that exceed the context.

        Ids that a row already has are kept if they decode to its text. Encoding the text of a
        sample again could give other ids, and would add an end token to a truncated one.

        Args:
            groups: The rows of each prompt.
            read_log: Receives the counts of dropped and re-encoded rows.
            encode_answer: Encodes one answer. The default appends the end token.
        """
        encode_answer = encode_answer or self.tokenizer.encode_answer
        stale_count = 0

        def encode_row(row: Preference) -> Preference:
            nonlocal stale_count
            answer_ids = {}
            for answer in dict.fromkeys([row.chosen, row.rejected, row.gold]):
                ids = row.answer_ids.get(answer)
                if ids and self.decodes_to(ids, answer):
                    answer_ids[answer] = list(ids)
                elif ids:
                    stale_count += 1
                    answer_ids[answer] = encode_answer(answer.removesuffix(END_OF_TEXT))
                elif answer:
                    answer_ids[answer] = encode_answer(answer)
            return row._replace(answer_ids=answer_ids)

        groups = [[encode_row(row) for row in group] for group in groups]
        if stale_count:
            read_log.add(
                f"Encoded {format_count(stale_count, 'answer')} again, because the saved token "
                "ids do not decode to the text."
            )
        groups = preferences.drop_pairs(
            groups, self.exceeds_context, "too long for the model", read_log
        )
        return preferences.drop_empty_groups(groups)

    def decodes_to(self, ids: Sequence[int], answer: str) -> bool:
        """Return whether `ids` spell `answer`, with or without a final end token."""
        if not all(0 <= token < len(self.tokenizer) for token in ids):
            return False
        return self.tokenizer.decode(ids) in (answer, answer + END_OF_TEXT)

    def exceeds_context(self, row: Preference) -> bool:
        """Return whether the prompt and the longest encoded answer of `row` exceed the context."""
        answer_length = max(map(len, row.answer_ids.values()), default=0)
        return len(self.tokenizer.encode_prompt(row.prompt)) + answer_length > self.context

    def build_examples(self, groups: Groups[Preference], roles: Sequence[str]) -> list[Example]:
        """Build one example for each prompt, or several if the prompt has many pairs.

        Args:
            groups: The rows of each prompt, with their `answer_ids`.
            roles: The answers to score, as in `Loss.reads`: for example chosen and rejected.
        """
        prefix_groups = []
        for group in groups:
            prompt_ids = self.tokenizer.encode_prompt(group[0].prompt)
            for start in range(0, len(group), MAX_PAIRS_PER_EXAMPLE):
                rows = group[start : start + MAX_PAIRS_PER_EXAMPLE]
                prefix_groups.append(SharedPrefixGroup(prompt_ids, rows))
        return self.build_prefix_examples(prefix_groups, roles)

    def build_prefix_examples(
        self, prefix_groups: Sequence[SharedPrefixGroup], roles: Sequence[str]
    ) -> list[Example]:
        """Build one example for each of `prefix_groups`, with the answers that play `roles`."""
        candidates = find_mismatched_answers([group.rows[0] for group in prefix_groups])
        if not self.skips_equal_mismatched:
            candidates = [answers[:1] for answers in candidates]
        return [
            self.build_example(group, roles, group_candidates)
            for group, group_candidates in zip(prefix_groups, candidates, strict=True)
        ]

    def build_example(
        self,
        group: SharedPrefixGroup,
        roles: Sequence[str],
        mismatched_candidates: Sequence[Sequence[int]],
    ) -> Example:
        """Build one example. An answer that several pairs share is stored, and scored, once.

        Args:
            group: The prompt's ids and rows.
            roles: The answers to score.
            mismatched_candidates: Answers to other prompts, for the role "mismatched" (KTO).
        """
        answer_indices: dict[tuple[tuple[int, ...], int], int] = {}  # by ids and prompt length
        pairs = []
        for row in group.rows:
            prompt_length = group.prompt_lengths.get(row.prompt, len(group.ids))
            role_indices = {}
            for role in roles:
                ids = get_answer_ids(row, role, mismatched_candidates)
                key = (tuple(ids), prompt_length)
                role_indices[role] = answer_indices.setdefault(key, len(answer_indices))
            pairs.append(Pair(**role_indices, tie=row.tie))

        # Only a mismatched answer, which was written for another prompt, can be truncated here.
        answers = [list(ids[: self.context - length]) for ids, length in answer_indices]
        forks = [length for _, length in answer_indices] if group.prompt_lengths else []
        pairs = preferences.normalize_pair_weights(pairs, self.tie_weight)
        return Example(group.ids, answers, pairs, forks=forks)


def get_answer_ids(
    row: Preference, role: str, mismatched_candidates: Sequence[Sequence[int]]
) -> Sequence[int]:
    """Return the ids of the answer of `row` that plays `role`.

    The mismatched answer is the first of `mismatched_candidates` that is not the chosen answer.
    """
    chosen_ids = row.answer_ids[row.chosen]
    if role == "mismatched":
        return next((ids for ids in mismatched_candidates if ids != chosen_ids), chosen_ids)
    if role == "rejected":
        return row.answer_ids[row.rejected]
    if role == "gold" and row.gold.strip():
        return row.answer_ids[row.gold]
    return chosen_ids


def find_mismatched_answers(rows: Iterable[Preference]) -> list[list[Sequence[int]]]:
    """For each of `rows`, return the next two distinct chosen answers, wrapping around at the end.

    The next row alone is not enough: in a file sorted by label, it has the same chosen answer.
    """
    chosen_answers = [row.answer_ids[row.chosen] for row in rows]
    row_count = len(chosen_answers)
    candidates: list[list[Sequence[int]]] = [[] for _ in chosen_answers]
    upcoming: list[Sequence[int]] = []
    for position in reversed(range(2 * row_count)):  # the first pass provides the wrap-around
        candidates[position % row_count] = upcoming
        answer = chosen_answers[position % row_count]
        if not upcoming or upcoming[0] != answer:
            upcoming = [answer, *upcoming[:1]]
    return candidates


def describe_example(example: Example, tokenizer: Tokenizer) -> str:
    """Decode the first pair of `example` with `tokenizer`, to show exactly what is trained."""

    def format_answer(answer_index: int) -> str:
        return repr(tokenizer.decode(example.answers[answer_index])[:MAX_ANSWER_CHARACTERS])

    pair = example.pairs[0]
    compared = [index for index in (pair.chosen, pair.rejected) if index != ABSENT] or [pair.gold]
    prompt_ids = example.prompt[: example.forks[0]] if example.forks else example.prompt
    prompt = tokenizer.decode(prompt_ids)[-MAX_PROMPT_CHARACTERS:]
    line = f"The model sees: {prompt!r} -> {' over '.join(map(format_answer, compared))}"
    if pair.gold not in (ABSENT, *compared):
        line += f", with gold {format_answer(pair.gold)}"
    return line


def describe_text(ids: Sequence[int], tokenizer: Tokenizer) -> str:
    """Decode the start of `ids` with `tokenizer`, for input that is not a prompt and an answer."""
    return f"The model sees: {tokenizer.decode(ids)[:MAX_PROMPT_CHARACTERS]!r}"
