"""Conversations, tokenizers with chat templates, and a way to see what a dataset learns."""

import itertools
import json
import random
import re
import struct

import numpy as np

from tests.support.commands import build
from tests.support.corpus import manifest_of, write_jsonl
from tests.support.paths import ROOT

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = {path.stem: path for path in sorted((ROOT / "tests/chats/templates").glob("*.jinja"))}
MARKERS = ["<s>", "</s>", "<|head|>", "<|body|>", "<|end|>", "<|call|>", "<|channel|>"]
MARKERS += ["<|system|>", "<|user|>", "<|assistant|>"]
CHAT_FLAGS = ("--messages-field", "messages")
ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds one.",
        "parameters": {
            "type": "object",
            "properties": {"x": {"type": "integer", "description": "A number."}},
            "required": ["x"],
        },
    },
}
CALL = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": {"x": 1}}}
USING_A_TOOL = [
    {"role": "user", "content": "1+1?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "two", "name": "add", "tool_call_id": "call00001"},
    {"role": "assistant", "content": "It is 2."},
]


def chat(*texts, system=None):
    """The user and the assistant take turns."""
    roles = itertools.cycle(["user", "assistant"])
    first = [] if system is None else [{"role": "system", "content": system}]
    return first + [{"role": next(roles), "content": text} for text in texts]


def numbered_chats(count, seed=0):
    """Distinct conversations. Answers are in capitals, and nothing else in ChatML is."""
    draw = random.Random(seed)
    return [
        chat(
            *(
                text
                for _ in range(draw.randint(1, 3))
                for text in (
                    f"ask {seed}.{n}" + "?" * draw.randint(0, 9),
                    "OK" * draw.randint(1, 9),
                )
            )
        )
        for n in range(count)
    ]


def untagged(family):
    """A test template as real ones mostly come, with no generation tag."""
    return re.sub(r"\{%(-?) (?:end)?generation %\}", r"{%\1 if 0 %}{% endif %}", tagged(family))


def tagged(family):
    return FAMILIES[family].read_text()


def byte_tokenizer(folder, template=None, markers=MARKERS, **config):
    """A model's folder, whose ids are the bytes and then the `markers`."""
    shown = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in shown]
    vocab = {chr(b): b for b in shown} | {chr(256 + n): b for n, b in enumerate(hidden)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": 256 + n, "content": marker, "special": True, **flags}
            for n, marker in enumerate(markers)
        ],
        "pre_tokenizer": step | {"use_regex": False},
        "decoder": step,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
    config = {"bos_token": "<s>", "eos_token": "</s>", **config}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if template is not None:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def write_chats(path, chats):
    """Each is a list of messages, or a whole record."""
    return write_jsonl(path, [{"messages": c} if isinstance(c, list) else c for c in chats])


def build_chats(folder, chats, *args, tokenizer="bytes"):
    """Build `folder`/data with no validation split, and return what the build printed."""
    source = write_chats(folder / "chats.jsonl", chats)
    flags = [*CHAT_FLAGS, "--val-fraction", 0, "--tokenizer", tokenizer]
    return build(source, "--out", folder / "data", *flags, *args)


def ids_and_masks(folder, split="train"):
    """Each document's ids and mask as lists, from the files alone, as docs/format.md has them."""
    manifest, documents = manifest_of(folder), []
    for shard in manifest["splits"][split]["shards"]:
        index = (folder / shard["idx"]).read_bytes()
        (count,) = struct.unpack_from("<Q", index, 18)
        ids = np.fromfile(folder / shard["bin"], manifest["dtype"]).tolist()
        packed = (folder / shard["mask"]).read_bytes()
        assert len(packed) == (len(ids) + 7) // 8
        bits = [bool(packed[n // 8] >> n % 8 & 1) for n in range(len(ids))]
        assert sum(bits) == shard["learned_tokens"]
        ends = itertools.accumulate(struct.unpack_from(f"<{count}i", index, 34), initial=0)
        documents += [(ids[a:b], bits[a:b]) for a, b in itertools.pairwise(ends)]
    return documents


def marked_texts(folder, split="train"):
    """For a tokenizer of bytes: each document, with ⟦what is learned⟧ and markers in guillemets."""
    definition = folder / manifest_of(folder)["tokenizer"]["path"] / "tokenizer.json"
    names = {t["id"]: t["content"] for t in json.loads(definition.read_bytes())["added_tokens"]}

    def spelled(token):
        return f"‹{names[token].strip('<|>')}›".encode() if token > 255 else bytes([token])

    def run(learned, pairs):
        text = b"".join(spelled(token) for token, _ in pairs).decode()
        return f"⟦{text}⟧" if learned else text

    return [
        "".join(itertools.starmap(run, itertools.groupby(zip(*each, strict=True), lambda p: p[1])))
        for each in ids_and_masks(folder, split)
    ]
