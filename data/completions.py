"""A row's cells as the prompt and the answers that the model sees, in plain text or as chat."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from data import InvalidRowError, UnsupportedRowError
from data.cells import is_nested
from data.chat import ASSISTANT_CUE, format_chat, is_formatted
from data.headers import normalize_name
from data.messages import (
    Content,
    Message,
    build_context,
    cut_after_turn,
    join_messages,
    parse_history,
    parse_messages,
    parse_transcript,
)
from data.tables import Table

END_MARKER = "<|endoftext|>"
ANSWER_ROLES = ["chosen", "rejected", "first answer", "second answer", "answer", "messages", "gold"]
# What follows a word without a space: closing punctuation, and endings such as 's.
ATTACHED = re.compile(r"[.,;:!?)\]}%…”’]|'(s|t|d|m|re|ve|ll)\b")
# Strings that stand for structure. They are parsed only if most of their column matches.
SERIALIZED = re.compile(
    r"""\s*(\[\s*)?\{.*?["'](role|from)["']: ?["'](user|human|assistant|gpt|system)""", re.S
)
SERIALIZED_BY_PANDAS = re.compile(rf"{SERIALIZED.pattern}|\[?\{{'\w+': |\['", re.S)
TRANSCRIPT = re.compile(r"\s*(System|Human|User):.*?\n\nAssistant:", re.S)
PROMPT_TRANSCRIPT = re.compile(rf"{TRANSCRIPT.pattern}\s*\Z", re.S)
HH_TRANSCRIPT = re.compile(r"\n\nHuman:.*?\n\nAssistant:", re.S)

type Cells = Mapping[str, str]  # one row's cells by role


class PromptCompletions(NamedTuple):
    prompt: str
    answers: list[str]


class CompletionBuilder:
    """Converts the rows of one file. What a column contains is decided once for all its rows."""

    def __init__(
        self, table: Table, indices: Mapping[str, int], is_chat: bool, is_verbatim: bool = False
    ) -> None:
        """`is_chat` forces the chat format, and `is_verbatim` leaves the cells as they are."""
        self.rows = [{role: row[index] for role, index in indices.items()} for _, row in table.rows]
        self.names = {role: normalize_name(table.header[index]) for role, index in indices.items()}
        self.answer_roles = [role for role in ANSWER_ROLES if role in indices]
        self.is_verbatim = is_verbatim
        self.is_instruction = self.names.get("prompt") == "instruction"
        self.changes: Counter[str] = Counter()  # log messages, with {} for the row count

        self.patterns: dict[str, re.Pattern[str]] = {}  # of the columns whose strings are parsed
        self.has_messages = False
        for role in indices.keys() & {"prompt", *ANSWER_ROLES}:
            cells = [row[role] for row in self.rows if row[role]]
            for pattern in self._get_allowed_patterns(role, table.is_typed):
                if _is_majority([bool(pattern.match(cell)) for cell in cells]):
                    self.patterns[role] = pattern
            self.has_messages |= role in self.patterns or any(map(is_nested, cells))

        # One conversation makes the whole file chat, so that the model learns a single format.
        is_chat |= self.is_instruction or self.has_messages or any(map(_has_context, self.rows))
        self.is_chat = is_chat and not is_verbatim
        # A repetition in a few rows is chance, as when "Hello" is answered with "Hello there".
        inputs = [row["input"].strip() in row["prompt"] for row in self.rows if row.get("input")]
        self.repeats_input = not self.is_instruction and _is_majority(inputs)
        prompts = [self._repeats_prompt(row) for row in self.rows if row.get("prompt")]
        self.repeats_prompt = _is_majority(prompts)

    def build_comparison(self, row: Cells) -> PromptCompletions:
        """Return the prompt that the answers share, and one answer for each of `answer_roles`."""
        prompt, answers = self._parse_row(row)
        if isinstance(prompt, str):
            return self._finish(prompt, [str(answer) for answer in answers])
        prompts, texts = [], []
        for answer in answers:
            messages = cut_after_turn(join_messages(prompt, answer), row.get("turn", ""))
            turns = [index for index, message in enumerate(messages) if message.role == "assistant"]
            last = turns[-1] if turns else len(messages)
            prompts.append(_format_prompt(row, messages[:last]))
            texts.append(messages[last].text if turns else "")
        if len(answers) > 1 and answers[1] and prompts[0] != prompts[1]:
            raise UnsupportedRowError("whose two conversations differ before the compared answer")
        return self._finish(prompts[0], [_format_answer(prompts[0], text) for text in texts])

    def build_turns(self, row: Cells) -> list[PromptCompletions]:
        """Return one example for each assistant turn of the row's only answer."""
        prompt, (answer,) = self._parse_row(row)
        if isinstance(prompt, str):
            return [self._finish(prompt, [str(answer)])]
        messages = join_messages(prompt, answer)
        examples = []
        for index, message in enumerate(messages):
            if message.is_target and index > 0:  # an opening greeting has no prompt
                text = _format_prompt(row, messages[:index])
                examples.append(self._finish(text, [_format_answer(text, message.text)]))
        if sum(message.role == "assistant" for message in messages[len(prompt) :]) > len(examples):
            self.changes["a turn with weight 0 or without a prompt is only context in {}"] += 1
        if not examples:
            raise UnsupportedRowError("without an assistant turn to train on")
        return examples

    def build_prompt(self, row: Cells) -> str:
        """Return the prompt of the last answer, or all messages if the user's turn is the last."""
        prompt, answers = self._parse_row(row, ignore_invalid_answers="prompt" in row)
        if isinstance(prompt, str):
            return prompt
        messages = join_messages(prompt, answers[0] if answers else "")
        messages = cut_after_turn(messages, row.get("turn", ""))
        targets = [index for index, message in enumerate(messages) if message.is_target]
        if targets and messages[-1].role == "assistant":
            messages = messages[: targets[-1]]
        return _format_prompt(row, messages)

    def _get_allowed_patterns(self, role: str, is_typed: bool) -> list[re.Pattern[str]]:
        """Return the forms in which the schema lets this role's strings stand for messages."""
        serialized = SERIALIZED if is_typed else SERIALIZED_BY_PANDAS
        if role == "prompt":
            return [] if self.is_instruction else [serialized, PROMPT_TRANSCRIPT]
        if role == "answer":
            return [] if is_typed else [serialized]
        is_whole_conversation = role == "messages" or "prompt" not in self.names
        return [serialized, TRANSCRIPT if is_whole_conversation else HH_TRANSCRIPT]

    def _repeats_prompt(self, row: Cells) -> bool:
        prompt = row.get("prompt", "").strip()
        answers = [row[role].lstrip() for role in self.answer_roles[:2] if row[role]]
        return bool(prompt and answers) and all(answer.startswith(prompt) for answer in answers)

    def _parse_cell(self, role: str, cell: str) -> Content:
        pattern = self.patterns.get(role)
        if is_nested(cell):
            return parse_messages(cell)
        if pattern is None or not pattern.match(cell):
            if role == "messages" and cell.strip():
                raise InvalidRowError(f"expected a list of messages, got {cell[:40]!r}")
            return str(cell)
        is_serialized = pattern in (SERIALIZED, SERIALIZED_BY_PANDAS)
        return parse_messages(cell) if is_serialized else parse_transcript(cell)

    def _parse_row(
        self, row: Cells, ignore_invalid_answers: bool = False
    ) -> tuple[Content, list[Content]]:
        """Return the prompt and the answers. If the prompt is a string, so is every answer."""
        prompt = row.get("prompt", "")
        extra = row.get("input", "")
        if extra and not is_nested(prompt) and not (self.repeats_input and extra.strip() in prompt):
            prompt = f"{prompt}\n\n{_require_text(extra, 'input')}"
        cells = [row[role] for role in self.answer_roles]
        if self.is_verbatim:
            if any(is_nested(cell) or SERIALIZED.match(cell) for cell in (prompt, *cells)):
                raise InvalidRowError(
                    "chat messages or a list, but a classifier needs a text and labels. "
                    "Train on conversations with train_text.py"
                )
            return str(prompt), [*cells]
        if self.repeats_prompt and self._repeats_prompt(row):
            cells = [_remove_prompt(cell, prompt) for cell in cells]
            self.changes["removed the repeated prompt in {}"] += 1
        answers: list[Content] = []
        for role, cell in zip(self.answer_roles, cells, strict=True):
            try:
                answers.append(self._parse_cell(role, cell))
            except InvalidRowError:
                if not ignore_invalid_answers:
                    raise
                answers.append("")
        if "prompt" not in row and not self.has_messages:
            prompt = _find_shared_prefix(*cells[:2])
            answers = [cell.removeprefix(prompt) for cell in cells]
            self.changes["took the words with which both texts begin as the prompt in {}"] += 1
        is_final = is_formatted(prompt) and not _has_context(row)
        if not self.is_chat or (is_final and all(isinstance(answer, str) for answer in answers)):
            return str(prompt), answers
        return build_context(self._parse_cell("prompt", prompt), answers), answers

    def _finish(self, prompt: str, answers: list[str]) -> PromptCompletions:
        """Remove closing end markers, and put the separating space at the start of each answer."""
        if self.is_verbatim:
            return PromptCompletions(prompt, answers)
        if not prompt:
            self.changes["the prompt is empty in {}"] += 1
        unmarked = [_remove_end_marker(answer) for answer in answers]
        if unmarked != answers:
            self.changes["read the closing <|endoftext|> as the end token in {}"] += 1
        stem = prompt.rstrip(" ")  # in GPT-2's tokens, a space belongs to the word after it
        spaced = []
        for answer in unmarked:
            if answer and not answer[0].isspace():
                needs_space = stem and not stem[-1].isspace() and not ATTACHED.match(answer)
                answer = (prompt[len(stem) :] or (" " if needs_space else "")) + answer
            spaced.append(answer)
        if spaced != unmarked:
            self.changes["put a space at the start of the answers in {}"] += 1
        return PromptCompletions(stem, spaced)


def _is_majority(flags: Sequence[bool]) -> bool:
    return 2 * sum(flags) > len(flags)


def _has_context(row: Cells) -> bool:
    return bool(row.get("system", "").strip()) or row.get("history", "").strip() not in ("", "[]")


def _require_text(cell: str, role: str) -> str:
    if is_nested(cell):
        raise InvalidRowError(f"expected text as the {role}, got {cell[:40]}. Save it as a string")
    return cell


def _format_prompt(row: Cells, messages: list[Message]) -> str:
    """Format `messages` after the row's `system` and `history`, unless they include those."""
    if not messages:
        raise UnsupportedRowError("without a prompt")
    turns = [(message.role, message.text.strip()) for message in messages]
    history = [(role, text.strip()) for role, text, _ in parse_history(row.get("history", ""))]
    if turns[: len(history)] != history:
        turns = history + turns
    if row.get("system", "").strip() and turns[0][0] != "system":
        turns.insert(0, ("system", _require_text(row["system"], "system message")))
    return format_chat(turns)


def _format_answer(prompt: str, text: str) -> str:
    is_new_turn = prompt.endswith(ASSISTANT_CUE)  # otherwise the answer continues a prefill
    return f" {text.strip()}" if is_new_turn and text.strip() else text.rstrip()


def _find_shared_prefix(first: str, second: str) -> str:
    """Return the whole words with which both texts begin."""
    matches = [left == right for left, right in zip(first, second, strict=False)]
    shared = first[: [*matches, False].index(False)]
    end = max(shared.rfind(" "), shared.rfind("\n") + 1)
    if end <= 0:
        raise UnsupportedRowError("whose two texts begin differently, so that they have no prompt")
    return shared[:end]


def _remove_prompt(answer: str, prompt: str) -> str:
    if answer.startswith(prompt):
        return answer.removeprefix(prompt)
    before, found, after = answer.partition(prompt.strip())
    return after if found and not before.strip() else answer


def _remove_end_marker(answer: str) -> str:
    """Training appends the real end token. Left in `answer`, the marker would train as text."""
    while answer.rstrip().endswith(END_MARKER):
        answer = answer.rstrip().removesuffix(END_MARKER).rstrip(" ")
    return answer
