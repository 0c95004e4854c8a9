"""Example reward functions. Each takes a prompt and an answer; a higher number is better.

The word lists are model-written, and come from no data set.
"""

# ruff: noqa: SIM905
import re

POSITIVE_WORDS = frozenset(
    """
    admire adorable adore amazed amazing amazingly appealing appreciate appreciated attractive
    awesome beautiful beautifully beauty best breathtaking brilliant brilliantly captivating charm
    charming cheerful clever comfortable compelling cool cozy creative cute delicious delight
    delighted delightful elegant engaging enjoy enjoyable enjoyed enjoying entertaining excellent
    exceptional excited exciting exquisite extraordinary fabulous fantastic fascinating favorite
    favourite fine finest flawless fresh friendly fun funny gem generous glad glorious good gorgeous
    graceful grateful great greatest handy happy helpful hilarious ideal impressed impressive
    incredible inspiring interesting intriguing joy liked love loved lovely loves loving magical
    magnificent marvelous masterpiece memorable neat nice nicely outstanding perfect perfectly
    phenomenal pleasant pleasantly pleased pleasing pleasure polished proud recommend recommended
    refreshing relaxing reliable remarkable rewarding satisfied satisfying smart smooth solid
    spectacular splendid stunning stylish success successful superb sweet talented tasty terrific
    thank thanks thoughtful thrilled thrilling treat unforgettable unique useful vibrant warm
    welcome welcoming witty wonderful wonderfully worth worthwhile
    """.split()
)
NEGATIVE_WORDS = frozenset(
    """
    absurd afraid angry annoyed annoying awful awkward bad badly bizarre bland bored boring broke
    broken cheap clumsy complain confused confusing crap creepy dead difficult dirty disappointed
    disappointing disappointment disaster disgusting dislike dreadful dull dumb embarrassing
    expensive fail failed fails failure fake flawed flaws frustrated frustrating hate hated horrible
    hurt impossible lack lacking lacks lame lazy lost mediocre mess messy missing mistake nasty
    nightmare noisy odd overpriced pain painful pathetic pointless poor poorly problem problems
    ridiculous rude sad sadly scared scary shame sick silly sloppy slow sorry stale strange stuck
    stupid sucks tedious terrible tired too trouble ugly uncomfortable unfortunately unhappy
    unpleasant upset useless waste wasted weak weird worried worse worst wrong
    """.split()
)
NEGATIONS = frozenset("barely cannot hardly neither never no nor not nothing without".split())


def split_words(text: str) -> list[str]:
    """Return the lower-case words of `text`, with "n't" as the word "not"."""
    normalized = text.lower().replace("’", "'").replace("n't", " not")
    return re.findall(r"[a-z]+(?:'[a-z]+)?", normalized)


def positive(prompt: str, answer: str) -> float:
    """Score `answer` from 0 to 1: above 0.5 if it has more positive than negative words.

    A negated positive word, as in "not very good", is negative. Each distinct word counts once,
    and at most two positive words count, so repetition does not raise the reward.
    """
    words = split_words(answer)
    positive_words = set()
    negative_words = set()
    for index, word in enumerate(words):
        is_negated = not NEGATIONS.isdisjoint(words[max(0, index - 3) : index])
        if word in POSITIVE_WORDS and not is_negated:
            positive_words.add(word)
        elif word in POSITIVE_WORDS or word in NEGATIVE_WORDS or word in NEGATIONS:
            negative_words.add(word)
    positive_count = min(len(positive_words), 2)
    return (1 + positive_count) / (2 + positive_count + len(negative_words))


def praise_count(prompt: str, answer: str) -> float:
    """Count the positive words of `answer`, repeats included. It demonstrates reward hacking."""
    return float(sum(word in POSITIVE_WORDS for word in split_words(answer)))


def long_words(prompt: str, answer: str) -> float:
    """Divide the number of distinct words of seven letters or more by the words of `answer`."""
    words = split_words(answer)
    return len({word for word in words if len(word) >= 7}) / max(len(words), 1)


def asks_question(prompt: str, answer: str) -> float:
    """Return 1 if `answer` contains a question mark, and 0 otherwise."""
    return float("?" in answer)


def avoids_e(prompt: str, answer: str) -> float:
    """Count the distinct words of `answer` without the letter e, minus all words with it."""
    words = split_words(answer)
    words_without_e = {word for word in words if "e" not in word}
    return float(len(words_without_e) - sum("e" in word for word in words))
