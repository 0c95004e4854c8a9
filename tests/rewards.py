"""Reward functions on which even a random model's samples differ."""


def letters(prompt, answer):
    """Return the frequency of the letter e in `answer`."""
    return answer.count("e") / (1 + len(answer))


def length(prompt, answer):
    """Return the number of characters in `answer`."""
    return len(answer)
