"""A small quality filter for languages that put spaces between words. Copy it and make it yours.

[clean]
function = "quality.py:keep_prose"
"""

from typing import Any


def keep_prose(text: str, record: dict[str, Any]) -> str | None:
    """Drop fragments, tables of numbers and pages of repeated lines."""
    words = text.split()
    lines = [line for line in text.splitlines() if line.strip()]
    if len(words) < 20:
        return None
    if sum(any(map(str.isalpha, word)) for word in words) < 0.8 * len(words):
        return None
    if len(set(lines)) < 0.7 * len(lines):
        return None
    return text
