"""Texts made to bring out any difference between two engines."""

import random

from prep.tokenization.definition import (
    BYTE_ALPHABET,
    Definition,
    is_byte_level,
    model_vocabulary,
)
from prep.tokenization.probing import PROBE

# A code point takes the place of each "?". Splitting rules tell letters of either case, digits,
# white space and the rest apart, and each of those joins a different set of these neighbours.
AMONG_CLASSES = "a?A?1?.? "
IN_A_WORD = "a? "

_AWKWARD = [
    *" \t\n\r\v\f\0\x1c\x1f\x7f\x85\xa0\u2003\u2028\u3000\ufeff\u200b\u200d\ufffd▁",
    *"aAzZsStT019.,!/_-<>'’\"ſKİıßǅªʰ²½٣éßя中あカー한ก🙂",
    *"\u0301\u0323\u0308\u0338\u093c\u0915\u1100\u1161\u11a8\u212b\ufe0f",  # NFC acts on these.
    *("'s", "'S", "'t", "'re", "'RE", "'ve", "'m", "'ll", "'Ll", "'d", "'ſ"),
    *(" ", "  ", "\n", "\n\n", "\r\n", " the", "The", "HTTP", "camelCase", "12345", "<0x41>"),
]


def showing_borders(definition: Definition) -> Definition:
    """The same splitting rules, with a vocabulary in which any wrong split changes the ids.

    A real vocabulary has few merges across a rare character's edge, so it would hide the fault
    in our trial and show it beside some other neighbour.
    """
    neighbours = [BYTE_ALPHABET[byte] for byte in AMONG_CLASSES.replace("?", "").encode()]
    merges = [(letter, after) for letter in BYTE_ALPHABET for after in neighbours]
    merges += [(before, letter) for before in neighbours for letter in BYTE_ALPHABET]
    merges = list(dict.fromkeys(merges))
    vocab = {token: index for index, token in enumerate([*BYTE_ALPHABET, *map("".join, merges)])}
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    return definition | {"model": model, "added_tokens": [], "post_processor": None}


def hard_texts(definition: Definition) -> list[bytes]:
    """Sequences, where single code points show nothing: runs, added tokens, marks and merges."""
    chance = random.Random(0)
    tokens = _token_texts(definition, chance)
    added = [token["content"] for token in definition["added_tokens"]]
    repeated = {token[0] for token in tokens if len(token) > 3 and len(set(token)) == 1}

    def mixtures(count: int, most: int, *pools: list[str]) -> list[str]:
        sizes = (chance.randint(1, most) for _ in range(count))
        return ["".join(chance.choice(chance.choice(pools)) for _ in range(n)) for n in sizes]

    texts = [
        "",
        PROBE,
        PROBE * 20,
        *_AWKWARD,
        *added,
        *(f"{' ' * n}a{' ' * n}b\n{' ' * n}" for n in range(1, 130)),
        *("x".join(c * n for n in range(1, 70)) for c in sorted(repeated | set("\n\t1"))),
        *("".join(tokens[start : start + 50]) for start in range(0, len(tokens), 50)),
        *mixtures(2000, 12, _AWKWARD),
        *mixtures(100, 200, _AWKWARD),  # Long enough to cross the engine's SIMD blocks.
        *mixtures(1000, 8, _AWKWARD, added or _AWKWARD, tokens),
    ]
    return [text.encode() for text in texts]


def _token_texts(definition: Definition, chance: random.Random) -> list[str]:
    tokens = list(model_vocabulary(definition))
    tokens = chance.sample(tokens, min(len(tokens), 20_000))
    if not is_byte_level(definition):
        return [token.replace("▁", " ") for token in tokens]
    to_latin1 = {ord(letter): byte for byte, letter in enumerate(BYTE_ALPHABET)}
    spelled = (token.translate(to_latin1).encode("latin-1", "ignore") for token in tokens)
    return [token.decode(errors="ignore") for token in spelled]
