"""Runs steps on plain strings."""

import numpy as np

from prep.core.documents import ORIGIN, Documents, Pairs
from prep.core.ragged import Texts


def as_texts(texts):
    return Texts.of(text.encode() for text in texts)


def as_documents(texts):
    origins = np.array([(0, line) for line in range(len(texts))], ORIGIN)
    return Documents(as_texts(texts), np.ones(len(texts), np.int64), origins)


def as_pairs(pairs):
    """Each is an input and its target."""
    origins = as_documents([text for text, _ in pairs]).origins
    return Pairs(as_texts(text for pair in pairs for text in pair), np.full(len(pairs), 2), origins)


def outcomes(steps, texts):
    """For each text, `(None, what is kept of it)` or `(the reason for its drop, None)`."""
    documents = as_documents(texts)
    for step in steps:
        documents = step.apply(documents)
    found = {line: (d.reason, None) for d in documents.drops for line in d.origins["line"]}
    for line, text in zip(documents.origins["line"], documents.texts, strict=True):
        found[line] = (None, text.decode())
    return [found[line] for line in range(len(texts))]


def reason(step, text):
    return outcomes([step], [text])[0][0]


def kept(step, text):
    return outcomes([step], [text])[0][1]
