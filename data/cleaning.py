"""Restore pre-tokenised reviews and reviews with HTML to the prose that GPT-2 was trained on."""

import re

REPAIRS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?i)\s*(<br\s*/?\s*>\s*)+", " "),
        (r"(?i)-lrb-", "("),
        (r"(?i)-rrb-", ")"),
        (r"\\([/*])", r"\1"),
        (r'"{2,}', '"'),  # quotation marks doubled by repeated CSV exports
        (r"`` ?| ?''", '"'),
        (r"` ", "'"),
        (r"(?i) (n't|'s|'re|'ve|'ll|'d|'m)\b", r"\1"),
        (r"(?<=\w) - (?=\w)", "-"),
        (r" ([,;:!?%)]|\.(?!\w))", r"\1"),
        (r"([($]) ", r"\1"),
        (r'" ([^"]+?) "', r'"\1"'),
    ]
]


def clean_review(text: str) -> str:
    text = " ".join(text.split())
    for pattern, replacement in REPAIRS:
        text = pattern.sub(replacement, text)
    return text.strip()
