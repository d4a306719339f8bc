"""Deciding whether the fast engine may stand in for the reference, and on which code points."""

import logging
import unicodedata
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from prep.settings import MB
from prep.tokenization import definition as definitions
from prep.tokenization import memo, trials
from prep.tokenization.engines import huggingface, load_reference
from prep.tokenization.engines.giga import Refused
from prep.tokenization.engines.interface import Engine
from prep.tokenization.fast import check_kind, load_fast
from prep.tokenization.suspects import SuspectFinder
from prep.tokenization.tokenizer import DEFINITION, Ranges, Tokenizer

log = logging.getLogger(__name__)

# The work from which the fast engine repays its loading and vetting.
WORTH_IT_BYTES = 8 * MB
WORTH_IT_BYTES_OVER_QUICK_REFERENCE = 300 * MB

_CODE_POINTS = 0x110000
_GROUP = 16  # Code points tried in one text, before those of a failing text are tried singly.


@dataclass(frozen=True)
class Finding:
    suspects: Ranges | None
    refusal: str = ""


def prepare(tokenizer: Tokenizer, work_bytes: int) -> Tokenizer:
    """The tokenizer with the fast engine switched on, if that is allowed, worth it and exact."""
    quick = tokenizer.library == "tokenizers" and huggingface.is_current()
    if not tokenizer.fast or work_bytes < (
        WORTH_IT_BYTES_OVER_QUICK_REFERENCE if quick else WORTH_IT_BYTES
    ):
        return tokenizer
    key = [
        b"vetting",
        *tokenizer.files.values(),
        memo.installed("gigatoken", "tokenizers", "sentencepiece"),
        unicodedata.unidata_version.encode(),
    ]
    finding = memo.remembered(key, Finding, lambda: vet(tokenizer))
    if finding.refusal:
        log.debug("The fast engine is not used for %s: %s.", tokenizer.info.name, finding.refusal)
    return replace(tokenizer, suspects=finding.suspects)


def vet(tokenizer: Tokenizer) -> Finding:
    try:
        check_kind(tokenizer)
        engines = load_fast(tokenizer), load_reference(tokenizer.library, tokenizer.files)
        definition = definitions.parse(tokenizer.files[DEFINITION])
        candidates = _candidates(definition)
        if definitions.is_byte_level(definition):
            files = {DEFINITION: definitions.dump(trials.showing_borders(definition))}
            stand_in = replace(tokenizer, files=files)
            pair = load_fast(stand_in), load_reference(tokenizer.library, files)
            agreeing = _agreeing(*pair, candidates, trials.AMONG_CLASSES)
        else:
            agreeing = _agreeing(*engines, candidates, trials.IN_A_WORD)
        if agreeing[:128] != list(range(128)):
            raise Refused("it differs on ASCII")
        suspects = _all_but(agreeing)
        texts = trials.hard_texts(definition)
        excused = set(SuspectFinder(suspects).find(texts))
        for index in np.flatnonzero(_differ(*engines, texts)):
            if index not in excused:
                raise Refused(f"it differs on {texts[index].decode()!r}")
    except Refused as refusal:
        return Finding(None, str(refusal))
    return Finding(suspects)


def _candidates(definition: definitions.Definition) -> list[int]:
    """The code points worth trying. The rest are so rare that the reference can have them."""
    blocks = [range(first, first + 64) for first in range(0x10000, 0x20000, 64)]
    in_use = [b for b in blocks if any(unicodedata.category(chr(c)) != "Cn" for c in b)]
    candidates = [*range(0xD800), *range(0xE000, 0x10000), *(c for b in in_use for c in b)]
    if any(step["type"] == "NFC" for step in definitions.steps(definition["normalizer"])):
        return [code for code in candidates if _normalizes_stably(chr(code))]
    return candidates


def _normalizes_stably(character: str) -> bool:
    """Whether every Unicode version treats it alike in every sequence, which no trial could show.

    Unicode promises that for old characters, and no newer symbol or digit composes or reorders.
    """
    if unicodedata.ucd_3_2_0.category(character) != "Cn":
        return True
    return unicodedata.category(character)[0] in "NPS" or "\U0001f000" <= character < "\U0001fb00"


def _agreeing(fast: Engine, reference: Engine, codes: list[int], template: str) -> list[int]:
    def failing(groups: list[list[int]]) -> list[list[int]]:
        texts = ["".join(template.replace("?", chr(c)) for c in group).encode() for group in groups]
        return [groups[index] for index in np.flatnonzero(_differ(fast, reference, texts))]

    differing: set[int] = set()
    for group in failing([codes[start : start + _GROUP] for start in range(0, len(codes), _GROUP)]):
        # If none fails alone, the fault lies between them, and all are suspect.
        differing.update(*(failing([[code] for code in group]) or [group]))
    return [code for code in codes if code not in differing]


def _differ(fast: Engine, reference: Engine, texts: list[bytes]) -> NDArray[np.bool_]:
    ours, theirs = (
        np.split(ids.astype(np.int32), np.cumsum(lengths)[:-1])
        for ids, lengths in (fast.encode(texts, 1), reference.encode(texts, 1))
    )
    return np.array([a.tobytes() != b.tobytes() for a, b in zip(ours, theirs, strict=True)])


def _all_but(codes: list[int]) -> Ranges:
    suspect = np.ones(_CODE_POINTS, bool)
    suspect[codes] = False
    edges = np.flatnonzero(np.diff(suspect, prepend=False, append=False)).tolist()
    return tuple(zip(edges[::2], edges[1::2], strict=True))
