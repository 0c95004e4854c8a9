"""Conversations as files store them: OpenAI's and ShareGPT's messages, and transcripts."""

import re
from itertools import pairwise
from typing import Any, NamedTuple

from data import InvalidRowError, UnsupportedRowError
from data.cells import parse_nested
from data.labels import normalize_label

ROLES = {"system": "system", "developer": "system"}
ROLES |= dict.fromkeys(["user", "human", "prompter"], "user")
ROLES |= dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model"], "assistant")
TOOL_ROLES = {"tool", "function", "function call", "tool call", "observation", "ipython"}
ROLE_KEYS = ("role", "from")
TEXT_KEYS = ("content", "value", "text", "parts")
SPEAKER = re.compile(r"(?:\A\s*|\n\n)(System|Human|User|Assistant):")


class Message(NamedTuple):
    role: str  # system, user or assistant
    text: str
    is_target: bool = False  # an assistant turn that gets a loss


type Content = str | list[Message]  # a cell's text, or the messages in it


def parse_messages(cell: str) -> list[Message]:
    """Parse a list of messages, one message, or an object with a list under `messages`."""
    value = parse_nested(cell)
    if value is None:
        raise InvalidRowError(f"the list of messages {cell[:40]!r} is cut short or malformed")
    if isinstance(value, dict):
        value = value.get("messages", value)
    return [_parse_message(item) for item in (value if isinstance(value, list) else [value])]


def parse_transcript(cell: str) -> list[Message]:
    """Parse HH-RLHF's `Human: ...` and `Assistant: ...`, with a blank line between turns."""
    parts = SPEAKER.split(cell)[1:]
    roles = [ROLES[speaker.lower()] for speaker in parts[::2]]
    turns = zip(roles, parts[1::2], strict=True)
    return [Message(role, text, role == "assistant") for role, text in turns]


def parse_history(cell: str) -> list[Message]:
    """Parse earlier turns: messages, a transcript, [question, answer] pairs, or a user's text."""
    value = parse_nested(cell)
    if isinstance(value, list) and all(isinstance(pair, list | tuple) for pair in value):
        turns = (zip(("user", "assistant"), pair, strict=False) for pair in value)
        return [Message(role, _parse_content(text)) for pair in turns for role, text in pair]
    if value is not None:
        return parse_messages(cell)
    if SPEAKER.match(cell):
        return parse_transcript(cell)
    return [Message("user", cell)] if cell.strip() else []


def build_context(prompt: Content, answers: list[Content]) -> list[Message]:
    """Return the prompt as untrained messages, without an empty last one or a copy of an answer."""
    messages = [Message("user", prompt)] if isinstance(prompt, str) else prompt
    texts = [join_messages([], answer)[-1].text.strip() for answer in answers]
    if messages:
        last_text = messages[-1].text.strip()
        if not last_text or (messages[-1].role == "assistant" and last_text in texts):
            messages = messages[:-1]
    return [Message(role, text) for role, text, _ in messages]


def join_messages(prompt: list[Message], answer: Content) -> list[Message]:
    """Return the whole conversation. `answer` may continue `prompt`, or repeat it."""
    if isinstance(answer, str) or not answer:
        return [*prompt, Message("assistant", str(answer or ""), is_target=True)]
    if any(first.role == second.role == "assistant" for first, second in pairwise(answer)):
        raise UnsupportedRowError("with consecutive assistant messages (give each reply a row)")
    is_reply = answer[0].role == "assistant"
    follows_reply = prompt and prompt[-1].role == "assistant" and answer[0].role == "user"
    if is_reply or (follows_reply and answer[0] not in prompt[:2]):
        return prompt + answer
    # A whole conversation repeats the prompt, though not always its system message.
    lacks_system = prompt and prompt[0].role == "system" and answer[0].role != "system"
    return [prompt[0], *answer] if lacks_system else answer


def cut_after_turn(messages: list[Message], turn: str) -> list[Message]:
    """Return `messages` up to the assistant's turn with the number `turn` (from 1), if given."""
    ends = [index + 1 for index, message in enumerate(messages) if message.role == "assistant"]
    if not turn.strip() or len(ends) < 2:
        return messages
    if normalize_label(turn) not in map(str, range(1, len(ends) + 1)):
        raise InvalidRowError(f"turn is {turn[:40]!r}, expected 1 to {len(ends)}")
    return messages[: ends[int(normalize_label(turn)) - 1]]


def _parse_message(item: Any) -> Message:
    role_name = _get_first_value(item, ROLE_KEYS)
    if role_name is None:
        raise InvalidRowError(
            f"expected text, or messages with a `role` and a `content`, got {str(item)[:60]}. "
            "Put each text in a column of its own, as a string"
        )
    role = normalize_label(str(role_name))
    if role in TOOL_ROLES or item.get("tool_calls") or item.get("function_call"):
        raise UnsupportedRowError("with tool calls")
    if role not in ROLES:
        raise UnsupportedRowError(f"with the role {role[:20]!r} (expected system, user, assistant)")
    if item.keys().isdisjoint(TEXT_KEYS):
        raise InvalidRowError(f"the message {str(item)[:60]} has no `content`")
    is_target = ROLES[role] == "assistant" and normalize_label(str(item.get("weight"))) != "0"
    return Message(ROLES[role], _parse_content(_get_first_value(item, TEXT_KEYS)), is_target)


def _parse_content(content: Any) -> str:
    """Return the text of a string, or of parts such as `{"type": "text", "text": "Hello"}`."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(_parse_content, content)))
    if isinstance(content, dict):
        text = _get_first_value(content, TEXT_KEYS)
        if text is None or content.get("type") not in (None, "text", "input_text", "output_text"):
            raise UnsupportedRowError("with tool calls, images or other content that is not text")
        return _parse_content(text)
    return "" if content is None else str(content)


def _get_first_value(item: Any, keys: tuple[str, ...]) -> Any:
    values = map(item.get, keys) if isinstance(item, dict) else ()
    return next((value for value in values if value is not None), None)
