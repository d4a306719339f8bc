"""Testing whether the fast engine gives the same ids as the reference library.

A code point on which they differ, or which is not tested, is a "suspect": a document that holds one
is encoded by the reference. Any other difference turns the fast engine off.
"""

import logging
import random
import sys
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from prep.core.keys import PROBE
from prep.core.user_cache import memoized
from prep.recipe.settings import MB
from prep.tokenization import definition as definitions
from prep.tokenization.codec import code_stamp
from prep.tokenization.definition import BYTE_ALPHABET, Definition, is_byte_level, model_vocabulary
from prep.tokenization.engines import Engine, has_tokenizers_1, load_reference
from prep.tokenization.fast import Refused, SuspectFinder, check_kind, load_fast
from prep.tokenization.tokenizer import DEFINITION, Ranges, Tokenizer

log = logging.getLogger(__name__)

# With less input than this, loading and vetting the fast engine takes longer than it saves.
WORTH_IT_BYTES = 8 * MB
WORTH_IT_BYTES_OVER_QUICK_REFERENCE = 300 * MB

_GROUP = 64  # Code points tried in one text, before those of a failing text are tried singly.

Engines = tuple[Engine, Engine]  # The fast one and the reference.

# A code point takes the place of each "?". Pre-tokenizers split between character classes (lower
# case, upper case, digit, punctuation, space), so the splits around it show which class it is in.
AMONG_CLASSES = "a?A?1?.? "
IN_A_WORD = "a? "

_EDGE_CASES = [
    *" \t\n\r\v\f\0\x1c\x1f\x7f\x85\xa0\u2003\u2028\u3000\ufeff\u200b\u200d\ufffd▁",
    *"aAzZsStT019.,!/_-<>'’\"ſKİıßǅªʰ²½٣éßя中あカー한ก🙂",
    *"\u0301\u0323\u0308\u0338\u093c\u0915\u1100\u1161\u11a8\u212b\ufe0f",  # NFC acts on these.
    *("'s", "'S", "'t", "'re", "'RE", "'ve", "'m", "'ll", "'Ll", "'d", "'ſ"),
    *(" ", "  ", "\n", "\n\n", "\r\n", " the", "The", "HTTP", "camelCase", "12345", "<0x41>"),
]


@dataclass(frozen=True)
class VettingResult:
    suspects: Ranges | None
    refusal: str = ""


def prepare(tokenizer: Tokenizer, work_bytes: int) -> Tokenizer:
    """The tokenizer with the fast engine switched on, if that is allowed, worth it and exact."""
    quick = tokenizer.library == "tokenizers" and has_tokenizers_1()
    if not tokenizer.fast or work_bytes < (
        WORTH_IT_BYTES_OVER_QUICK_REFERENCE if quick else WORTH_IT_BYTES
    ):
        return tokenizer
    key = [
        b"vetting",
        *tokenizer.files.values(),
        code_stamp("gigatoken", "tokenizers", "sentencepiece"),
        unicodedata.unidata_version.encode(),
    ]
    result = memoized("tokenizers", key, VettingResult, lambda: vet(tokenizer))
    if result.refusal:
        log.debug("The fast engine is not used for %s: %s.", tokenizer.info.name, result.refusal)
    return replace(tokenizer, suspects=result.suspects)


def vet(tokenizer: Tokenizer) -> VettingResult:
    try:
        check_kind(tokenizer)
        definition = definitions.parse(tokenizer.files[DEFINITION])
        engines = _engines(tokenizer)
        suspects = _suspect_ranges(tokenizer, definition, engines)
        texts = hard_texts(definition)
        failed = [texts[index] for index in _differing(engines, texts)]
        with_suspects = SuspectFinder(suspects).find(failed)
        for index, text in enumerate(failed):
            if index not in with_suspects:
                raise Refused(f"it differs on {text.decode()!r}")
    except Refused as refusal:
        return VettingResult(None, str(refusal))
    return VettingResult(suspects)


def _engines(tokenizer: Tokenizer) -> Engines:
    return load_fast(tokenizer), load_reference(tokenizer.library, tokenizer.files)


def _suspect_ranges(tokenizer: Tokenizer, definition: Definition, engines: Engines) -> Ranges:
    """The code points on which the engines are not shown to agree."""
    template = IN_A_WORD
    if definitions.is_byte_level(definition):
        files = {DEFINITION: definitions.dump(with_split_revealing_vocabulary(definition))}
        engines, template = _engines(replace(tokenizer, files=files)), AMONG_CLASSES

    def failing(groups: list[str]) -> list[str]:
        texts = ["".join([template.replace("?", c) for c in group]).encode() for group in groups]
        return [groups[index] for index in _differing(engines, texts)]

    candidates = _code_points_to_test(definition)
    suspect = np.ones(sys.maxunicode + 1, bool)
    suspect[np.frombuffer(candidates.encode("utf-32-le"), "<u4")] = False
    groups = [candidates[start : start + _GROUP] for start in range(0, len(candidates), _GROUP)]
    for group in failing(groups):
        # If no code point of the group fails alone, a combination does, so all are suspect.
        suspect[[*map(ord, failing([*group]) or group)]] = True
        if suspect[:128].any():
            raise Refused("it differs on ASCII")
    edges = np.flatnonzero(np.diff(suspect, prepend=False, append=False)).tolist()
    return tuple(zip(edges[::2], edges[1::2], strict=True))


def _code_points_to_test(definition: Definition) -> str:
    """The assigned blocks of the first two planes. The rest are too rare to be worth testing."""
    blocks = (range(first, first + 64) for first in range(0x10000, 0x20000, 64))
    in_use = [b for b in blocks if any(unicodedata.category(chr(c)) != "Cn" for c in b)]
    candidates: Iterable[str] = map(chr, chain(range(0xD800), range(0xE000, 0x10000), *in_use))
    if any(step["type"] == "NFC" for step in definitions.steps(definition["normalizer"])):
        candidates = filter(_normalizes_stably, candidates)
    return "".join(candidates)


def _normalizes_stably(character: str) -> bool:
    """Whether NFC treats it alike in every Unicode version. The engines may use different ones.

    Testing it alone cannot show that, since NFC acts on sequences. Unicode guarantees it for the
    characters of version 3.2, and no newer symbol or digit composes or reorders.
    """
    if unicodedata.ucd_3_2_0.category(character) != "Cn":
        return True
    return unicodedata.category(character)[0] in "NPS" or "\U0001f000" <= character < "\U0001fb00"


def _differing(engines: Engines, texts: list[bytes]) -> list[int]:
    ours, theirs = (engine.encode(texts, 1).astype(np.int32) for engine in engines)
    return [index for index in range(len(texts)) if ours[index] != theirs[index]]


def with_split_revealing_vocabulary(definition: Definition) -> Definition:
    """The same splitting rules, with a vocabulary in which any wrong split changes the ids.

    A real vocabulary seldom merges a rare character with its neighbour, so a wrong split could
    give the right ids in our test texts and wrong ones in a corpus.
    """
    neighbours = [BYTE_ALPHABET[byte] for byte in AMONG_CLASSES.replace("?", "").encode()]
    merges = [(letter, after) for letter in BYTE_ALPHABET for after in neighbours]
    merges += [(before, letter) for before in neighbours for letter in BYTE_ALPHABET]
    merges = list(dict.fromkeys(merges))
    vocab = {token: index for index, token in enumerate([*BYTE_ALPHABET, *map("".join, merges)])}
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    return definition | {"model": model, "added_tokens": [], "post_processor": None}


def hard_texts(definition: Definition) -> list[bytes]:
    """Texts for faults that need several characters: runs, added tokens, marks and merges."""
    rng = random.Random(0)
    tokens = _token_texts(definition, rng)
    added = [token["content"] for token in definition["added_tokens"]]
    repeated = {token[0] for token in tokens if len(token) > 3 and len(set(token)) == 1}

    def mixtures(count: int, most: int, *pools: list[str]) -> list[str]:
        sizes = (rng.randint(1, most) for _ in range(count))
        return ["".join(rng.choice(rng.choice(pools)) for _ in range(n)) for n in sizes]

    texts = [
        "",
        PROBE,
        PROBE * 20,
        *_EDGE_CASES,
        *added,
        *(f"{' ' * n}a{' ' * n}b\n{' ' * n}" for n in range(1, 130)),
        *("x".join(c * n for n in range(1, 70)) for c in sorted(repeated | set("\n\t1"))),
        *("".join(tokens[start : start + 50]) for start in range(0, len(tokens), 50)),
        *mixtures(2000, 12, _EDGE_CASES),
        *mixtures(100, 200, _EDGE_CASES),  # Long enough to cross the engine's SIMD blocks.
        *mixtures(1000, 8, _EDGE_CASES, added or _EDGE_CASES, tokens),
    ]
    return [text.encode() for text in texts]


def _token_texts(definition: Definition, rng: random.Random) -> list[str]:
    tokens = list(model_vocabulary(definition))
    tokens = rng.sample(tokens, min(len(tokens), 20_000))
    if not is_byte_level(definition):
        return [token.replace("▁", " ") for token in tokens]
    to_latin1 = {ord(letter): byte for byte, letter in enumerate(BYTE_ALPHABET)}
    spelled = (token.translate(to_latin1).encode("latin-1", "ignore") for token in tokens)
    return [token.decode(errors="ignore") for token in spelled]
