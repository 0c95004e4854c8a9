"""GPT-2's byte-pair tokenizer: tiktoken, built from the model's own vocabulary."""

import codecs
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import tiktoken
from tiktoken_ext.openai_public import r50k_pat_str

from gpt2 import pretrained
from gpt2.config import ModelError

END_OF_TEXT = "<|endoftext|>"

# vocab.json writes a printable byte as itself, and the others as the characters from 256 up.
_PRINTABLE_BYTES = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
_OTHER_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(_OTHER_BYTES)}

# tiktoken's regular expression overflows its stack on about a million whitespace characters.
MAX_WHITESPACE_RUN = 2**16
_LONG_WHITESPACE = re.compile(rf"(?<!\s)\s{{{MAX_WHITESPACE_RUN},}}")

type AddedTokens = dict[int, dict[str, Any]]  # by token id, in transformers' format


class Tokenizer:
    """Converts between text and token ids.

    Args:
        vocabulary: the id of each token, as in vocab.json.
        merges: the lines of merges.txt. They are only kept to be saved.
        added: tokens that were added to the vocabulary, and are never split.
        chat_template: the Jinja template that the model was saved with. It is saved again.
    """

    def __init__(
        self,
        vocabulary: dict[str, int],
        merges: list[str],
        added: AddedTokens | None = None,
        chat_template: str | None = None,
    ) -> None:
        self.vocabulary = vocabulary
        self.merges = merges
        self.added = added or {}
        self.chat_template = chat_template

        special_tokens = {token["content"]: token_id for token_id, token in self.added.items()}
        all_tokens = vocabulary | special_tokens
        if END_OF_TEXT not in all_tokens:
            raise ModelError(f"the vocabulary has no {END_OF_TEXT}, so it is not a GPT-2's")
        self.end_of_text = all_tokens[END_OF_TEXT]
        special_tokens[END_OF_TEXT] = self.end_of_text
        self._encoding = tiktoken.Encoding(
            "gpt2",
            pat_str=r50k_pat_str,
            # A token's id is also its merge priority.
            mergeable_ranks={
                token.translate(_TO_LATIN_1).encode("latin-1"): token_id
                for token, token_id in vocabulary.items()
                if token not in special_tokens
            },
            special_tokens=special_tokens,
        )
        longest_first = sorted(self.added.items(), key=lambda item: -len(item[1]["content"]))
        self._added_pattern = "|".join(
            f"(?P<id{token_id}>{_build_token_pattern(token)})"
            for token_id, token in longest_first
            if token_id != self.end_of_text
        )

    @classmethod
    def from_pretrained(cls, name: str | Path) -> Self:
        """Load the tokenizer of a hub name, a Hugging Face directory or a run."""
        directory = pretrained.resolve_model_directory(name)
        tokenizer_json = _read_optional_json(directory / "tokenizer.json")
        tokenizer_config = _read_optional_json(directory / "tokenizer_config.json")

        # Versions of transformers keep added tokens in three different files.
        added: AddedTokens = {}
        for content, token_id in _read_optional_json(directory / "added_tokens.json").items():
            added[token_id] = {"content": content}
        for token in tokenizer_json.get("added_tokens", []):
            token_id = token.pop("id")
            added[token_id] = token
        for token_id, token in tokenizer_config.get("added_tokens_decoder", {}).items():
            added[int(token_id)] = token

        if (directory / "merges.txt").is_file():
            vocabulary = pretrained.read_json(directory / "vocab.json")
            merges = (directory / "merges.txt").read_text(encoding="utf-8").splitlines()[1:]
        elif tokenizer_json:
            vocabulary = tokenizer_json["model"]["vocab"]
            pairs = tokenizer_json["model"]["merges"]
            merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in pairs]
        else:
            raise ModelError(f"{directory}: has neither merges.txt nor tokenizer.json")
        return cls(vocabulary, merges, added, _read_chat_template(directory, tokenizer_config))

    def __len__(self) -> int:
        return self._encoding.n_vocab

    def encode(self, text: str) -> list[int]:
        """Return the token ids of `text`. A literal end-of-text marker in it is ordinary text."""
        if not self._added_pattern:
            return self._encode_ordinary(text)
        ids = []
        start = 0
        for match in re.finditer(self._added_pattern, text):
            token_id = int(str(match.lastgroup).removeprefix("id"))
            preceding_text = text[start : match.start()]
            if self.added[token_id].get("lstrip"):
                preceding_text = preceding_text.rstrip()
            ids += self._encode_ordinary(preceding_text)
            ids.append(token_id)
            start = match.end()
        return ids + self._encode_ordinary(text[start:])

    def _encode_ordinary(self, text: str) -> list[int]:
        """Encode text without added tokens, with any very long whitespace run cut into chunks."""
        ids = []
        start = 0
        for match in _LONG_WHITESPACE.finditer(text):
            for end in range(match.start() + MAX_WHITESPACE_RUN, match.end(), MAX_WHITESPACE_RUN):
                ids += self._encoding.encode_ordinary(text[start:end])
                start = end
        return ids + self._encoding.encode_ordinary(text[start:])

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoding.decode(ids)

    def decode_tokens(self, ids: Sequence[int]) -> list[str]:
        """Return one string for each id. Joined, they equal `decode(ids)`.

        A character whose bytes span several tokens goes to the last of them.
        """
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        texts = []
        for index, token_bytes in enumerate(self._encoding.decode_tokens_bytes(ids)):
            texts.append(decoder.decode(token_bytes, final=index == len(ids) - 1))
        return texts

    def encode_prompt(self, text: str) -> list[int]:
        """Encode a prompt. An empty one becomes the end-of-text token, as the model needs input."""
        return self.encode(text) or [self.end_of_text]

    def encode_answer(self, text: str) -> list[int]:
        """Encode an answer apart from its prompt, as in sampling, and append the end-of-text token.

        Training on that token teaches the model to stop.
        """
        return [*self.encode(text), self.end_of_text]

    def decode_answer(self, ids: Sequence[int]) -> str:
        """Decode `ids` without their end-of-text tokens."""
        return self.decode([token_id for token_id in ids if token_id != self.end_of_text])

    def export_files(self, **settings: Any) -> dict[str, str]:
        """Return the names and contents of the files from which transformers builds this tokenizer.

        `settings` go into tokenizer_config.json. `chat_template=None` saves no template.
        """
        config: dict[str, Any] = {"chat_template": self.chat_template} | settings
        if config["chat_template"] is None:
            del config["chat_template"]
        config["tokenizer_class"] = "GPT2Tokenizer"
        config["pad_token"] = END_OF_TEXT
        config["added_tokens_decoder"] = self.added
        return {
            "vocab.json": json.dumps(self.vocabulary),
            "merges.txt": "\n".join(["#version: 0.2", *self.merges, ""]),
            "tokenizer_config.json": json.dumps(config),
        }


def _read_optional_json(path: Path) -> dict[str, Any]:
    return pretrained.read_json(path) if path.is_file() else {}


def _read_chat_template(directory: Path, tokenizer_config: dict[str, Any]) -> str | None:
    """Return the template that transformers would apply to this directory's chats."""
    path = directory / "chat_template.jinja"
    if path.is_file():
        return path.read_text(encoding="utf-8")
    template = tokenizer_config.get("chat_template")
    if isinstance(template, list):
        templates_by_name = {entry["name"]: entry["template"] for entry in template}
        return templates_by_name.get("default")
    return template


def _build_token_pattern(token: dict[str, Any]) -> str:
    """Return the regular expression for an added token.

    `encode` applies "lstrip" itself, since a pattern that starts with whitespace takes quadratic
    time on a long whitespace run.
    """
    pattern = re.escape(token["content"])
    if token.get("single_word"):
        pattern = rf"(?<!\w){pattern}(?!\w)"
    if token.get("rstrip"):
        pattern += r"\s*"
    return pattern
