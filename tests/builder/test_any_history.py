"""Whatever has happened to a corpus and its dataset, a build gives a clean build's bytes.

After gc, the folder then holds just a clean build's files. After a purge, no byte of it spells
a text that was taken down. The same goes for chats and for a mix.
"""

import contextlib
import gzip
import itertools
import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import xxhash
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import prep
from prep.sources import local
from prep.versions.verify import verify
from tests.support.chats import chat, ids_and_masks
from tests.support.commands import run_prep
from tests.support.corpus import files_holding, jsonl, published, sentences, texts_of
from tests.support.nightly import kept, rotate_logs
from tests.support.plain_paragraphs import cut
from tests.support.served import files_of

pytestmark = pytest.mark.slow

NAMES = st.sampled_from(["a.jsonl", "b.jsonl", "c/d.jsonl", "c/e.jsonl", "f.jsonl.gz"])
POOL = sentences(80)
TEXTS = st.builds(
    lambda start, count: POOL[start : start + count],
    st.integers(0, 79),
    st.sampled_from([1, 3, 40]),
)
BLOCK = """
from pathlib import Path
BLOCKED = Path(__file__).with_name("blocked.txt").read_text()
def keep(text, record):
    return None if BLOCKED in text else text
"""
STEPS = {
    "decontaminate": lambda text, blocked: f" {blocked} " not in f" {' '.join(text.split())} ",
    "function": lambda text, blocked: blocked not in text,
    "gopher_quality": lambda text, _: {"the", "at"} & set(text.split()),
}


class Crash(BaseException):
    pass


@contextlib.contextmanager
def crashing_after(calls, name):
    """Every later call of this function of `os` fails too, as if the process were gone."""
    count, function = itertools.count(), getattr(os, name)

    def failing(*args, **options):
        if next(count) >= calls:
            raise Crash
        function(*args, **options)

    with mock.patch.object(os, name, failing), contextlib.suppress(Crash):
        yield


def lasting_files(folder):
    """Every file by name, with its bytes unless those tell of earlier runs."""
    passing = re.compile(r"(.*/)?(cache/.*|runs\.jsonl|barred\.json)")
    return {
        name: None if name.endswith(("history.json", "exclusions")) else data
        for name, data in files_of(folder).items()
        if not passing.fullmatch(name)
    }


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = contextlib.ExitStack()
        self.root = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.stack.enter_context(mock.patch.object(local, "_SETTLING_NS", 0))
        self.stack.enter_context(mock.patch("os.fsync"))  # Slow, and no power is cut here.
        self.out, self.files, self.whole = self.root / "out", {}, {}
        self.keys = {"tokenizer.name": "bytes", "source.val_fraction": 0.2}
        self.keys["shard.source_mb"] = 0.002
        self.steps = []
        (self.root / "block.py").write_text(BLOCK)
        self.edit_the_block_list("red red")
        self.keys["clean.exclude"] = self.root / "takedowns.txt"
        self.excluded, self.purged = [], set()
        self.list_hashes([])
        self.write("base.jsonl", POOL[:20])
        self.recipe = self.root / "in"

    def teardown(self):
        try:
            self.build_and_collect_garbage()
        finally:
            self.stack.close()

    @rule(name=NAMES, texts=TEXTS)
    def write(self, name, texts):
        self.files[name] = texts
        path = self.root / "in" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        data = jsonl(map(self._record, texts))
        path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)

    @rule(name=NAMES, texts=TEXTS, at=st.integers(0, 60))
    def insert(self, name, texts, at):
        old = self.files.get(name, [])
        self.write(name, old[:at] + texts + old[at:])

    @rule(texts=TEXTS)
    def add_near_copies(self, texts):
        self.write("g.jsonl", [text + "\n" for text in texts])

    @rule(name=NAMES, to=NAMES | st.none())
    def move_or_remove(self, name, to):
        if name in self.files:
            (self.root / "in" / name).unlink()
            texts = self.files.pop(name)
            if to:
                self.write(to, texts)

    @rule(
        dedup=st.sampled_from([False, True, "near"]), mode=st.sampled_from(["concat", "best_fit"])
    )
    def change_settings(self, dedup, mode):
        self.keys |= {"clean.dedup": dedup, "pack.mode": mode}

    @rule(steps=st.lists(st.sampled_from(sorted(STEPS)), max_size=2))
    def change_steps(self, steps):
        self.keys["clean.steps"] = [self._step(name) for name in steps]
        self.steps = steps

    @rule(word=st.sampled_from(["kettle boat", "dawn at", "red red"]))
    def edit_the_block_list(self, word):
        (self.root / "blocked.txt").write_text(word)

    @rule(numbers=st.sets(st.sampled_from([0, 7, 19, 39, 60])), keep_listing=st.booleans())
    def exclude(self, numbers, keep_listing):
        """Once a build has had the list, the folder's record is enough."""
        texts = [POOL[number] + end for number in numbers for end in ("", "\n")]
        self.excluded += texts
        self.list_hashes(texts)
        self._build(self.out)
        self.whole = self._published(self.out)
        self.list_hashes(texts * keep_listing)

    @rule()
    def restore(self):
        if self.excluded:
            self.list_hashes([])
            assert run_prep("restore", self.out, *map(self._hash, self.excluded)).returncode == 0
            self.excluded, self.purged = [], set()

    @rule(steps=st.integers(0, 25))
    def take_down(self, steps):
        """With a purge that is killed, and run again."""
        self.exclude({steps}, keep_listing=steps % 2)
        with crashing_after(steps, "unlink"):
            run_prep("gc", self.out, "--purge")
        assert run_prep("gc", self.out, "--purge").returncode == 0
        self.purged.update(text.rstrip() for text in self.excluded)

    @invariant()
    def no_file_holds_what_was_purged(self):
        """As text or as ids, after the purge and after whatever follows it."""
        for text in self.purged:
            assert files_holding(self.out, text) == []

    def list_hashes(self, texts):
        (self.root / "takedowns.txt").write_text("\n".join(map(self._hash, texts)))

    def _hash(self, text):
        return xxhash.xxh3_128_hexdigest(self._hashed(text))

    @rule()
    def roll_back(self):
        if self.out.exists() and run_prep("rollback", self.out).returncode == 0:
            opened = prep.open_dataset(self.out)
            for dataset in getattr(opened, "sources", {"": opened}).values():
                ids = (each for split in dataset for each in dataset[split])
                assert not set(self.excluded) & set(map(self._text, ids))
            self.whole = self._published(self.out)
            run_prep("rollback", self.out, "--release")

    @rule()
    def collect_garbage(self):
        if self.out.exists():
            assert run_prep("gc", self.out, "--keep", 1).returncode == 0

    @rule()
    def build_and_collect_garbage(self):
        self.build()
        self.collect_garbage()
        assert lasting_files(self.out) == lasting_files(self.root / "clean")

    @rule()
    def rotate_the_logs(self):
        if self.whole:
            before = kept(self.out)
            rotate_logs(self.out)
            for path in self.out.glob("versions/*"):
                os.utime(path, (0, 0))
            assert kept(self.out) == before

    @rule(which=st.integers(0, 99))
    def lose_a_file(self, which):
        if files := sorted([*self.out.glob("**/s[hi]*/*"), *self.out.glob("**/drops/*")]):
            files[which % len(files)].unlink()
            self.whole = {}

    @rule(writes=st.integers(0, 25))
    def interrupted_build(self, writes):
        with crashing_after(writes, "replace"):
            self._build(self.out)
            self.whole = self._published(self.out)
        if self.whole and self._published(self.out) != self.whole:  # Killed after publishing.
            self.whole = self._clean_build()

    @rule()
    def build(self):
        self._build(self.out)
        self.whole = self._published(self.out)
        assert self.whole == self._clean_build()
        dropped, firsts = 0, {}
        for folder, names in self._datasets().items():
            texts = [text for name in sorted(names) for text in self.files[name]]
            val = self._texts(folder, "val")
            expected = self._deduplicated(self._filtered(texts), val, firsts)
            assert self._texts(folder, "train") == [text for text in expected if text not in val]
            assert val == [text for text in expected if text in val]
            dropped += len(texts) - len(expected)
        assert len(run_prep("dropped", self.out, "--json").stdout.splitlines()) == dropped
        assert verify(str(self.out)).faults == {}

    @invariant()
    def the_last_version_stands(self):
        assert not self.whole or self._published(self.out) == self.whole

    def _filtered(self, texts):
        blocked = (self.root / "blocked.txt").read_text()
        for step in self.steps:
            spared = set(filter(self._is_held_out, texts)) if step == "decontaminate" else ()
            texts = [text for text in texts if text in spared or STEPS[step](text, blocked)]
        return [text for text in texts if text not in self.excluded]

    def _is_held_out(self, text):
        place = int.from_bytes(bytes.fromhex(self._hash(text))[:8], "little") / 2**64
        return place < self.keys["source.val_fraction"]

    def _deduplicated(self, texts, val, firsts):
        """`firsts` has the first text of each cluster, and gains those of this dataset."""
        if not (dedup := self.keys.get("clean.dedup")):
            return texts
        earlier = set(firsts.values())
        for text in val + texts:
            firsts.setdefault(text.rstrip() if dedup == "near" else text, text)
        return [text for text in dict.fromkeys(texts) if text in set(firsts.values()) - earlier]

    def _step(self, name):
        if name == "gopher_quality":
            lenient = {"min_words": 0, "min_mean_word_chars": 0, "min_alphabetic_words": 0}
            return {"step": name, **lenient, "stop_words": ["the", "at"], "min_stop_words": 1}
        if name == "decontaminate":
            return {"step": name, "against": self.root / "blocked.txt", "ngram": 2}
        paths = {"function": f"{self.root}/block.py:keep", "watch": self.root / "blocked.txt"}
        return {"step": name, **paths}

    def _build(self, out, **keys):
        prep.build(self.recipe, out, set=self.keys | keys, allow_shrink=True)

    def _clean_build(self):
        shutil.rmtree(self.root / "clean", ignore_errors=True)
        (everything := self.root / "all.txt").write_text("\n".join(map(self._hash, self.excluded)))
        self._build(self.root / "clean", **{"clean.exclude": everything})
        return self._published(self.root / "clean")

    # What differs for chats or for a mix.

    _published, _texts = staticmethod(published), staticmethod(texts_of)

    def _datasets(self):
        """Each one's folder, and the files that it reads."""
        return {self.out: self.files}

    def _record(self, text):
        return text

    def _hashed(self, text):
        return text.encode()

    def _text(self, ids):
        return bytes(ids[:-1].tolist()).decode()


class ChatHistory(History):
    """Each text is the answer to the same question."""

    def __init__(self):
        super().__init__()
        self.keys["source.messages_field"] = "messages"

    @rule(dedup=st.sampled_from([False, True, "near"]), length=st.sampled_from([256, 512]))
    def change_settings(self, dedup, length):
        self.keys |= {"clean.dedup": dedup, "pack.seq_len": length}

    @rule(steps=st.sampled_from([[], ["decontaminate"]]))
    def change_steps(self, steps):
        super().change_steps(steps=steps)

    def _record(self, text):
        return {"messages": chat("?", text)}

    def _hashed(self, text):
        options = {"sort_keys": True, "separators": (",", ":"), "ensure_ascii": False}
        return json.dumps([chat("?", text), None], **options).encode()

    def _text(self, ids):
        spelled = bytes(min(token, 255) for token in ids)  # No text has that byte.
        return spelled.partition(b"assistant\n")[2].partition(b"\xff")[0].decode()

    def _texts(self, folder, split):
        return [self._text(ids) for ids, _ in ids_and_masks(folder, split)]


class MixHistory(History):
    """The files in `c/` are the second source."""

    def __init__(self):
        super().__init__()
        self.write("c/base.jsonl", sentences(20, seed=1))
        self.recipe = self.root / "mix.toml"
        self.recipe.write_text(
            'sources.one = { train = ["in/*.jsonl*"], weight = 1 }\n'
            'sources.two = { train = ["in/c"], weight = 1 }\n'
        )

    def _datasets(self):
        two = {name for name in self.files if name.startswith("c/")}
        return {self.out / "one": self.files.keys() - two, self.out / "two": two}

    def _published(self, folder):
        mix = (folder / "mix.json").read_bytes()
        files = {"mix.json": mix}
        for source in json.loads(mix)["sources"]:
            dataset = folder / source["name"]  # Whose own current version may be another.
            manifest = (dataset / f"versions/{source['version']}.json").read_text()
            names = re.findall(r'"((?:shards|plans|origins)/[^"]+)"', manifest)
            files[source["name"]] = manifest, [(dataset / name).read_bytes() for name in names]
        return files


class ParagraphHistory(MixHistory):
    """Each text follows one of a few long lines."""

    def __init__(self):
        super().__init__()
        self.keys["clean.dedup_paragraphs"] = True

    @rule(cutting=st.booleans())
    def cut_paragraphs(self, cutting):
        self.keys["clean.dedup_paragraphs"] = cutting

    @rule(number=st.sampled_from([3, 7, 19, 39]))
    def take_down_as_it_is_cut(self, number):
        """By the hash that a search of the current version prints."""
        self._build(self.out)
        done = run_prep("search", f"{self.out}@{kept(self.out)[-1]}", POOL[number], "--json")
        if hashes := [json.loads(line)["hash"] for line in done.stdout.splitlines()]:
            (self.root / "takedowns.txt").write_text("\n".join(hashes))
            self._build(self.out)
            assert run_prep("gc", self.out, "--purge").returncode == 0
            assert run_prep("search", self.out, POOL[number]).stdout == ""
            self.list_hashes([])
            assert run_prep("restore", self.out, *hashes).returncode == 0
        self.build()

    @rule()
    def build(self):
        super().build()
        splits = [(folder, split) for folder in self._datasets() for split in ("val", "train")]
        texts = [text for each in splits for text in texts_of(*each)]
        whole = [self._record(text) for each in splits for text in self._texts(*each)]
        assert texts == (cut(whole) if self.keys["clean.dedup_paragraphs"] else whole)

    def _record(self, text):
        return f"{len(text.rstrip()) % 7} b c d e f g h i j k l m;\n{text}"

    def _hashed(self, text):
        return self._record(text).encode()

    def _text(self, ids):
        return super()._text(ids).rpartition(";\n")[2]

    def _texts(self, folder, split):
        return [text.rpartition(";\n")[2] for text in texts_of(folder, split)]


TestAnyHistory = History.TestCase
TestAnyHistory.settings = settings(max_examples=30, stateful_step_count=25)
TestAnyHistoryOfChats = ChatHistory.TestCase
TestAnyHistoryOfChats.settings = settings(max_examples=10, stateful_step_count=25)
TestAnyHistoryOfAMix = MixHistory.TestCase
TestAnyHistoryOfAMix.settings = settings(max_examples=10, stateful_step_count=25)
TestAnyHistoryOfParagraphs = ParagraphHistory.TestCase
TestAnyHistoryOfParagraphs.settings = settings(max_examples=5, stateful_step_count=20)
