"""Writes small fastText classifiers, in the library's format."""

import struct

import numpy as np

LOSSES = {"hs": 1, "ns": 2, "softmax": 3, "ova": 4}


def classifier(weights, supervised=True, loss="softmax"):
    """`weights[label][word]` is the word's logit. A text's logits are the mean over known words."""
    labels, words = list(weights), sorted({word for row in weights.values() for word in row})
    vectors = [[weights[label].get(word, 0) for label in labels] for word in words]
    names = [f"__label__{label}" for label in labels]
    return _file(words, names, vectors, np.eye(len(labels)), 1, loss, 0, supervised)


def random_classifier(words, labels, dim=8, ngrams=2, loss="softmax", subwords=0):
    """`labels` are given with their prefix."""
    rng, buckets = np.random.default_rng(0), 997 * (ngrams > 1 or subwords > 0)
    vectors, output = (rng.normal(size=(n, dim)) for n in (len(words) + buckets, len(labels)))
    return _file(words, labels, vectors, output, ngrams, loss, subwords, True)


def _file(words, labels, vectors, output, ngrams, loss, subwords, supervised):
    kind, buckets, dim = 3 if supervised else 2, len(vectors) - len(words), output.shape[1]
    settings = [dim, 5, 5, 1, 5, ngrams, LOSSES[loss], kind, buckets, subwords, subwords, 100]
    parts = [struct.pack("<14id", 793712314, 12, *settings, 1e-4)]
    parts.append(struct.pack("<3i2q", len(words) + len(labels), len(words), len(labels), 100, -1))
    parts += [word.encode() + struct.pack("<xqb", 1, 0) for word in words]
    parts += [label.encode() + struct.pack("<xqb", 1, 1) for label in labels]
    for matrix in np.array(vectors, "<f4"), np.array(output, "<f4"):
        parts.append(struct.pack("<?2q", False, *matrix.shape) + matrix.tobytes())
    return b"".join(parts)
