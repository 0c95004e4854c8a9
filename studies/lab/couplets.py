"""The task: answer a line of three words with a line that rhymes. Change the reward here."""

from collections.abc import Callable
from functools import cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

SYLLABLES = {"day": 1, "away": 2, "light": 1, "tonight": 2, "sea": 1, "memory": 3}
RHYMES = {"day": "A", "away": "A", "light": "B", "tonight": "B", "sea": "C", "memory": "C"}
WORDS = list(SYLLABLES)
END = len(WORDS)  # the id of the token that ends an answer
PROMPT_WORDS = 3
MAX_ANSWER_WORDS = 4
CORRECT_ABOVE = 0.5  # where a study needs right and wrong answers, a higher reward is right


def reward(prompt: str, answer: str) -> float:
    """Any function of the two texts will do. The studies' settings suit values from 0 to 1."""
    if not answer:
        return 0.0
    return (
        score_rhyme(prompt, answer) + score_metre(prompt, answer) + score_variety(prompt, answer)
    ) / 3


def score_rhyme(prompt: str, answer: str) -> float:
    first = prompt.split()[-1]
    second = answer.split()[-1]
    return float(first != second and RHYMES[first] == RHYMES[second])


def score_metre(prompt: str, answer: str) -> float:
    """1 for equally many syllables, and a third less for each one too many or too few."""
    first, second = (sum(SYLLABLES[word] for word in line.split()) for line in (prompt, answer))
    return max(0.0, 1 - abs(first - second) / 3)


def score_variety(prompt: str, answer: str) -> float:
    """The share of the couplet's words that are distinct."""
    words = f"{prompt} {answer}".split()
    return len(set(words)) / len(words)


def list_lines(*lengths: int) -> list[str]:
    return [" ".join(words) for length in lengths for words in product(WORDS, repeat=length)]


PROMPTS = list_lines(PROMPT_WORDS)
# A model can stop at once, so the empty answer is listed too. Then the probabilities add up to 1.
ANSWERS = list_lines(*range(MAX_ANSWER_WORDS + 1))
PROMPT_INDICES = {prompt: index for index, prompt in enumerate(PROMPTS)}
ANSWER_INDICES = {answer: index for index, answer in enumerate(ANSWERS)}
LENGTHS = torch.tensor([len(answer.split()) for answer in ANSWERS])  # (A,), in words
SHUFFLED_PROMPT_INDICES: list[int] = np.random.default_rng(0).permutation(len(PROMPTS)).tolist()
HELD_OUT = SHUFFLED_PROMPT_INDICES[:48]
TRAINING = SHUFFLED_PROMPT_INDICES[48:]


@cache
def encode(line: str) -> tuple[int, ...]:
    return tuple(WORDS.index(word) for word in line.split())


def encode_answer(answer: str) -> tuple[int, ...]:
    """An answer of the greatest length is cut off there, so it has no end token."""
    return (*encode(answer), END)[:MAX_ANSWER_WORDS]


@cache
def score_all(score: Callable[[str, str], float]) -> Tensor:
    """(P, A). Rounded, so that scores which are equal on paper are equal here."""
    scores = [[score(prompt, answer) for answer in ANSWERS] for prompt in PROMPTS]
    return torch.tensor(scores, dtype=torch.float64).round(decimals=9)
