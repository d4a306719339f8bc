"""Reading and editing a parsed `tokenizer.json`.

We edit the JSON ourselves because each generation of `tokenizers` saves it differently, and the
files that a dataset carries must not depend on which is installed.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from prep.dataset.spelling import BYTE_ALPHABET as BYTE_ALPHABET

Definition = dict[str, Any]

# What `tokenizers` takes off beside a token with `lstrip` or `rstrip`: Unicode's White_Space.
SPACES = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)


def bytes_of_token(name: str) -> bytes:
    """The bytes of a byte-level token, or of a byte-fallback one such as <0xE4>."""
    if name.startswith("<0x") and name.endswith(">"):
        return bytes.fromhex(name[3:-1])
    return bytes(map(BYTE_ALPHABET.index, name))


def new_definition(model: dict[str, Any], **parts: Any) -> Definition:
    """Truncation, padding and marker templates are left out of every definition."""
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": None,
        "post_processor": None,
        "decoder": None,
        **parts,
        "model": model,
    }


def parse(data: bytes) -> Definition:
    saved = msgspec.json.decode(data, type=Definition)
    model = {"type": _model_type(saved["model"])} | saved["model"]
    if model.get("dropout"):
        model["dropout"] = None  # It would make the ids random.
    ignored = ("model", "truncation", "padding", "post_processor")
    return new_definition(model, **{key: saved[key] for key in saved if key not in ignored})


def _model_type(model: dict[str, Any]) -> str:
    """Files from early releases of `tokenizers` have no "type"."""
    if "merges" in model:
        return "BPE"
    if isinstance(model["vocab"], list):
        return "Unigram"
    return "WordPiece" if "continuing_subword_prefix" in model else "WordLevel"


def outline(data: bytes) -> Definition:
    """A definition whose bulky vocabulary and merges stay unparsed, which is ten times quicker."""

    def table(raw: bytes | msgspec.Raw, *unparsed: str) -> Definition:
        parts = msgspec.json.decode(raw, type=dict[str, msgspec.Raw])
        return {k: v if k in unparsed else msgspec.json.decode(v) for k, v in parts.items()}

    definition = table(data, "model")
    return definition | {"model": table(definition["model"], "vocab", "merges")}


def dump(definition: Any) -> bytes:
    return msgspec.json.encode(definition)


def model_vocabulary(definition: Definition) -> dict[str, int]:
    vocab = definition["model"]["vocab"]
    if isinstance(vocab, dict):
        return vocab
    return {piece: index for index, (piece, _) in enumerate(vocab)}


def vocabulary(definition: Definition) -> dict[str, int]:
    added = {token["content"]: token["id"] for token in definition["added_tokens"]}
    in_model = model_vocabulary(definition)
    return in_model | {token: added[token] for token in added if token not in in_model}


def unknown_id(definition: Definition) -> int | None:
    """The id that the model gives to text it cannot spell."""
    model = definition["model"]
    unk_id: int | None = model.get("unk_id")
    return model_vocabulary(definition).get(model["unk_token"]) if "unk_token" in model else unk_id


def lend_unknown(definition: Definition) -> int | None:
    """BPE with no unknown token skips what it cannot spell. Give it one, and return the id."""
    model, known = definition["model"], vocabulary(definition)
    if model["type"] != "BPE" or model.get("unk_token") is not None:
        return None
    token, token_id = "\U0010ffff unknown", max(known.values()) + 1
    model |= {"vocab": known | {token: token_id}, "unk_token": token, "fuse_unk": False}
    return token_id


def added_token(content: str, token_id: int, *, special: bool = True) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": content, **flags, "special": special}


def add_token(definition: Definition, known: dict[str, int], text: str, token_id: int) -> None:
    """Add a special token to `definition`, and to `known`, which is its vocabulary."""
    vocab = definition["model"]["vocab"]
    if token_id != len(known) and isinstance(vocab, dict):
        # `tokenizers` gives an added token the id len(vocab), which is wrong if the ids have gaps.
        vocab.update(known | {text: token_id})
    definition["added_tokens"].append(added_token(text, token_id))
    known[text] = token_id


def ordinary_added_tokens(definition: Definition) -> list[dict[str, Any]]:
    """The added tokens that are matched in text."""
    return [token for token in definition["added_tokens"] if not token["special"]]


def special_words(definition: Definition) -> set[str]:
    """The special tokens that are also in the vocabulary, where the model would match them in text.

    BPE never does, since no merge leads to one.
    """
    model = definition["model"]
    if model["type"] == "BPE":
        return set()
    special = {token["content"] for token in definition["added_tokens"] if token["special"]}
    return (special & model_vocabulary(definition).keys()) - {model.get("unk_token")}


def steps(component: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """A normalizer or pre-tokenizer, with its sequences flattened."""
    if component and component["type"] == "Sequence":
        for step in component.get("normalizers") or component.get("pretokenizers") or ():
            yield from steps(step)
    elif component:
        yield component


def drop_start_space(definition: Definition) -> bool:
    """Some put a space before a text, but not after a marker. Edit that out, and say if it did."""
    found = [s for s in steps(definition["pre_tokenizer"]) if s.get("prepend_scheme") == "first"]
    for step in found:
        step["prepend_scheme"] = "never"
        step.pop("add_prefix_space", None)
    return bool(found)


def saved_template(data: bytes) -> list[tuple[str, int] | None]:
    """The markers that a `tokenizer.json` puts around a text, with None for the text itself."""
    saved = msgspec.json.decode(data, type=dict[str, msgspec.Raw]).get("post_processor")
    processor = (saved and msgspec.json.decode(saved)) or {}
    for step in processor.get("processors", [processor]):
        if "cls" in step:  # RoBERTa's and BERT's.
            return [(*step["cls"],), None, (*step["sep"],)]
        if "single" in step:
            names = [piece.get("SpecialToken", {}).get("id") for piece in step["single"]]
            found = [step["special_tokens"].get(name) for name in names]
            return [each and (each["tokens"][0], each["ids"][0]) for each in found]
    return [None]


def is_byte_level(definition: Definition) -> bool:
    return any(step["type"] == "ByteLevel" for step in steps(definition["pre_tokenizer"]))
