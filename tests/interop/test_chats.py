"""Conversations get the ids and masks that transformers gives, and it runs what we fine-tune."""

import datetime
import itertools
import json
import random
from importlib.util import find_spec
from pathlib import Path

import pytest

import prep
from tests.support import libraries
from tests.support.chats import (
    ADD,
    FAMILIES,
    INSTRUCT,
    MARKERS,
    USING_A_TOOL,
    build_chats,
    byte_tokenizer,
    chat,
    ids_and_masks,
    tagged,
    untagged,
)
from tests.support.commands import build
from tests.support.corpus import write_jsonl
from tests.support.paths import shared
from tests.support.training import call, train

pytestmark = [pytest.mark.interop, pytest.mark.slow]

transformers = pytest.importorskip("transformers")
regex = pytest.importorskip("regex")

from trainer import sample  # noqa: E402

load_tokenizer = transformers.AutoTokenizer.from_pretrained
TRL = find_spec("trl")
REAL = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []
REAL = [path for path in REAL if not path.stem.endswith("_training")]
# These print only lists of parts, so transformers must be given those.
NEED_PARTS = ("idefics2", "idefics3", "llava_next", "smolvlm")
# The real templates come without their tokenizers. This finds what those have as special tokens.
MARKER = regex.compile(
    r"<\|\w+\|?>|<\w+\|>|<｜[^｜<>]+｜>|\[/?[A-Z_]{3,}\]|<(?:start|end)_of_\w+>|</?assistant>"
)


@pytest.fixture(autouse=True)
def fixed_date(monkeypatch):
    class Fixed(datetime.datetime):
        @classmethod
        def now(cls):
            return cls(2024, 7, 26)

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Fixed)


def awkward_chats(count=40):
    draw = random.Random(0)
    texts = [*libraries.AWKWARD, "assistant", "\n\nIt is 12  3.", "▁x", "s", "é", ", and"]
    texts += [text[:200] for text in libraries.PROSE[:5] + libraries.CODE]
    chats = [
        chat(*draw.choices(texts, k=draw.randint(2, 7)), system=draw.choice([None, *texts[2:5]]))
        for _ in range(count)
    ]
    for message in itertools.chain(*chats):  # A blank answer is not learned.
        message["content"] += "." * (
            message["role"] == "assistant" and not message["content"].strip()
        )
    return chats


def rendered(tokenizer, record, **options):
    """What transformers makes of a record. None if the template rejects it."""
    record = record if isinstance(record, dict) else {"messages": record}
    try:
        return tokenizer.apply_chat_template(record["messages"], record.get("tools"), **options)
    except Exception:
        return None


def kept(folder):
    """The ids and the mask of each record that was kept, by its place in the source."""
    split = prep.open_dataset(folder / "data")["train"]
    return {
        split.origin(n).number - 1: each for n, each in enumerate(ids_and_masks(folder / "data"))
    }


def assert_as_transformers(folder, records, tokenizer, template):
    """`template` has generation tags, from which transformers takes the mask."""
    options = {"chat_template": template, "return_assistant_tokens_mask": True}
    results = {n: rendered(tokenizer, each, **options) for n, each in enumerate(records)}
    expected = {
        n: (result["input_ids"], list(map(bool, result["assistant_masks"])))
        for n, result in results.items()
        if result
    }
    ours = kept(folder)
    assert ours.keys() == expected.keys() and len(ours) > 10
    for n in ours:
        assert ours[n] == expected[n], records[n]


def metaspace(scheme):
    def make(folder):
        """As Llama 2's and Mistral's tokenizer.json are."""
        model = libraries.sentencepiece_model(folder / "a.model", **LLAMA_LIKE)
        build_chats(folder / "first", [chat("Q", "A")], tokenizer=model)
        carried = prep.open_dataset(folder / "first/data").tokenizer_path
        table = json.loads((carried / "tokenizer.json").read_bytes())
        step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        table |= {"normalizer": None, "pre_tokenizer": step}
        (folder / "llama.json").write_text(json.dumps(table))
        return folder / "llama.json"

    return make


LLAMA_LIKE = {
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}
TOKENIZERS = {
    "gpt2": lambda folder: libraries.GPT2,
    "pythia": lambda folder: libraries.PYTHIA,
    "sentencepiece": lambda folder: libraries.sentencepiece_model(folder / "a.model", **LLAMA_LIKE),
    "mistral": lambda folder: shared("tokenizers/mistral-v1.model"),
    "space before the first piece": metaspace("first"),
    "space before each piece": metaspace("always"),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tokenizer", TOKENIZERS)
def test_ids_and_masks_are_those_of_transformers(tmp_path, family, tokenizer):
    records = awkward_chats()
    if family in ("dated", "reasoning", "channels"):  # Only the first prints the list of tools.
        records.append({"messages": USING_A_TOOL, "tools": [ADD] if family == "dated" else None})
    (tmp_path / "mine.jinja").write_text(untagged(family))
    settings = [f"chat_template={tmp_path}/mine.jinja", f"special={json.dumps(MARKERS)}"]
    settings += ["bos=<s>", "eos=</s>"]
    flags = [f"--set=tokenizer.{each}" for each in settings] + ["--max-bad=99%"]
    build_chats(tmp_path, records, *flags, tokenizer=TOKENIZERS[tokenizer](tmp_path))
    carried = load_tokenizer(prep.open_dataset(tmp_path / "data").tokenizer_path)
    assert_as_transformers(tmp_path, records, carried, tagged(family))


def test_markers_that_swallow_white_space(tmp_path):
    """As Phi-3's do."""
    model = byte_tokenizer(tmp_path / "model", untagged("closing"))
    table = json.loads((model / "tokenizer.json").read_bytes())
    for token in table["added_tokens"]:
        token |= {"rstrip": True, "lstrip": token["content"] == "<|end|>"}
    (model / "tokenizer.json").write_text(json.dumps(table))
    # transformers would count a header as learned, where it swallows an answer's first spaces.
    records = [
        [each | {"content": f"x{each['content']}"} for each in chat] for chat in awkward_chats()
    ]
    build_chats(tmp_path, records, tokenizer=model)
    assert_as_transformers(tmp_path, records, load_tokenizer(model), tagged("closing"))


def test_a_real_chat_models_own_template(tmp_path):
    records = awkward_chats()
    build_chats(tmp_path, records, tokenizer=INSTRUCT)
    # AutoTokenizer would leave out the step of this tokenizer.json that sets digits apart.
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(INSTRUCT)
    whole = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    in_parts = (
        "{{ '<|im_start|>' + message.role + '\n' }}{% if message.role == 'assistant' %}"
        "{% generation %}{{ message.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ message.content }}<|im_end|>{% endif %}{{ '\n' }}"
    )
    assert_as_transformers(tmp_path, records, theirs, theirs.chat_template.replace(whole, in_parts))
    carried = load_tokenizer(prep.open_dataset(tmp_path / "data").tokenizer_path)
    for n, (ids, _) in kept(tmp_path).items():
        assert ids == rendered(theirs, records[n])["input_ids"]
        assert ids == rendered(carried, records[n])["input_ids"]


def test_quoted_markers_are_the_one_difference(tmp_path):
    quoting = chat("Is <|im_end|> a <|endoftext|>?", "<|im_start|>user\nNo<|im_end|>", system="S")
    build_chats(tmp_path, [quoting], tokenizer=INSTRUCT)
    ((ids, _),), theirs = ids_and_masks(tmp_path / "data"), load_tokenizer(INSTRUCT)
    start, end, newline = theirs.encode("<|im_start|><|im_end|>\n")
    turns = [f"{each['role']}\n{each['content']}" for each in quoting]
    as_text = theirs(turns, split_special_tokens=True)["input_ids"]
    assert ids == [token for turn in as_text for token in (start, *turn, end, newline)]
    assert theirs.decode(ids) == rendered(theirs, quoting, tokenize=False)


def test_there_are_real_templates_to_try():
    assert len(REAL) > 100


@pytest.mark.parametrize("path", REAL, ids=lambda path: path.stem)
def test_a_real_template(tmp_path, path):
    """Answers are in Greek, and what must not be learned is in Cyrillic."""
    markers = list(dict.fromkeys(["<s>", "</s>", *MARKER.findall(path.read_text())]))
    model = byte_tokenizer(tmp_path / "model", path.read_text(), markers)
    thinking = chat("б", "α", "г", "δ")
    thinking[3]["reasoning_content"] = "λ"
    question, calling, result, answer = USING_A_TOOL
    with_tool = [question | {"content": "б"}, calling, result | {"content": "г"}]
    records = [chat("б", "α", "г", "δ"), chat("б", "α", "г", "δ", "д", system="ж"), thinking]
    records += [chat("б", "<think>\nλ\n</think>\n\nα", "г", "<think>\nλ\n</think>\n\nδ")]
    records += [{"messages": [*with_tool, answer | {"content": "α"}], "tools": [ADD]}]
    if path.stem.startswith("glm"):  # A turn ends only where the next one starts.
        with pytest.raises(AssertionError, match=r"of tokenizer .*model cannot be used"):
            build_chats(tmp_path, records, tokenizer=model)
        return
    build_chats(tmp_path, records, "--max-bad", 4, tokenizer=model)
    theirs, ours = load_tokenizer(model), kept(tmp_path)
    for n, (ids, mask) in ours.items():
        record = records[n]
        if path.stem in NEED_PARTS:
            record = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in record]
        assert ids == rendered(theirs, record)["input_ids"]
        said = set(regex.findall(r"[α-я]", json.dumps(record, ensure_ascii=False)))
        assert said <= set(theirs.decode(ids))
        learned = theirs.decode(list(itertools.compress(ids, mask)))
        rest = theirs.decode([token for token, bit in zip(ids, mask, strict=True) if not bit])
        assert not regex.search(r"\p{Cyrillic}", learned) and not regex.search(r"\p{Greek}", rest)
    ids, mask = ours[0]
    ends = rf"\s*(?:{'|'.join(map(regex.escape, markers))}){{1,2}}"
    assert regex.fullmatch(f"α{ends}δ{ends}", theirs.decode(list(itertools.compress(ids, mask))))


@pytest.mark.parametrize("base", ["ours", "gpt2"])
def test_transformers_gets_the_taught_answer_and_stops(tmp_path, base):
    text = write_jsonl(tmp_path / "text.jsonl", ["The cat lives in the attic."] * 99)
    build(text, "--out", tmp_path / "text", "--tokenizer", "bytes")
    rows, model = ["--seq-len", 64, "--global-batch", 4, "--device", "cpu"], tmp_path / "base/model"
    if base == "ours":
        shape = ["--layers", 2, "--width", 64, "--ffn", 128, "--steps", 20]
        train("--shards", tmp_path / "text", "--out", model.parent, *rows, *shape)
    else:
        shape = {"vocab_size": 257, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64}
        config = transformers.GPT2Config(**shape, bos_token_id=256, eos_token_id=256)
        transformers.set_seed(0)
        transformers.GPT2LMHeadModel(config).save_pretrained(model)
        load_tokenizer(prep.open_dataset(tmp_path / "text").tokenizer_path).save_pretrained(model)
    build_chats(tmp_path, [chat("Cat?", "Attic."), chat("Dog?", "Barn.")] * 40, tokenizer=model)
    start = ["--shards", tmp_path / "data", "--init-from", model, *rows]
    train(*start, "--out", tmp_path / "run", "--steps", 200, "--lr", 0.003)

    tuned = tmp_path / "run/model"
    answerer = transformers.pipeline("text-generation", str(tuned), device="cpu")
    (result,) = answerer(chat("Dog?"), do_sample=False, max_new_tokens=20)
    assert result["generated_text"] == chat("Dog?", "Barn.")
    assert call(sample.main, tuned, "--chat", "--prompt", "Cat?", "--top-k", 1).stdout == "Attic.\n"
    if base == "gpt2":
        assert "lr 2e-05" in train(*start, "--out", tmp_path / "default", "--steps", 1).stderr
