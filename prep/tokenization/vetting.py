"""Deciding whether the fast engine may be used."""

from prep.tokenization.tokenizer import Tokenizer


def prepare(tokenizer: Tokenizer, work_bytes: int) -> Tokenizer:
    return tokenizer
