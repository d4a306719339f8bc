"""Whatever has happened to a corpus and its dataset, a build gives a clean build's bytes."""

import contextlib
import gzip
import itertools
import os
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
from tests.support.commands import run_prep
from tests.support.corpus import files_holding, jsonl, published, sentences, texts_of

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
        self.exclude(set())
        self.write("base.jsonl", POOL[:20])

    def teardown(self):
        try:
            self.build()
        finally:
            self.stack.close()

    @rule(name=NAMES, texts=TEXTS)
    def write(self, name, texts):
        self.files[name] = texts
        path = self.root / "in" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(jsonl(texts)) if name.endswith(".gz") else jsonl(texts))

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

    @rule(numbers=st.sets(st.sampled_from([0, 7, 19, 39, 60])))
    def exclude(self, numbers):
        self.excluded = [POOL[number] + end for number in numbers for end in ("", "\n")]
        hashes = (xxhash.xxh3_128_hexdigest(text.encode()) for text in self.excluded)
        (self.root / "takedowns.txt").write_text("\n".join(hashes))

    @rule(steps=st.integers(0, 25))
    def take_down(self, steps):
        """With a purge that is killed, and run again."""
        self.exclude({steps})
        self._build(self.out)
        self.whole = published(self.out)
        with crashing_after(steps, "unlink"):
            run_prep("gc", self.out, "--purge")
        assert run_prep("gc", self.out, "--purge").returncode == 0
        assert files_holding(self.out, POOL[steps]) == []

    @rule()
    def roll_back(self):
        if self.out.exists() and run_prep("rollback", self.out).returncode == 0:
            assert not set(self.excluded) & {*texts_of(self.out), *texts_of(self.out, "val")}
            self.whole = published(self.out)
            run_prep("rollback", self.out, "--release")

    @rule()
    def collect_garbage(self):
        if self.out.exists():
            assert run_prep("gc", self.out, "--keep", 1).returncode == 0

    @rule(which=st.integers(0, 99))
    def lose_a_file(self, which):
        if files := sorted(self.out.glob("s[hi]*/*")) + sorted(self.out.glob("drops/*")):
            files[which % len(files)].unlink()
            self.whole = {}

    @rule(writes=st.integers(0, 25))
    def interrupted_build(self, writes):
        with crashing_after(writes, "replace"):
            self._build(self.out)
            self.whole = published(self.out)

    @rule()
    def build(self):
        self._build(self.out)
        shutil.rmtree(self.root / "clean", ignore_errors=True)
        self._build(self.root / "clean")
        self.whole = published(self.out)
        assert self.whole == published(self.root / "clean")
        texts = [text for name in sorted(self.files) for text in self.files[name]]
        read, blocked = len(texts), (self.root / "blocked.txt").read_text()
        for step in self.steps:
            texts = [text for text in texts if STEPS[step](text, blocked)]
        texts = [text for text in texts if text not in self.excluded]
        val = texts_of(self.out, "val")
        if dedup := self.keys.get("clean.dedup"):
            texts, firsts = list(dict.fromkeys(texts)), {}
        if dedup == "near":
            for text in val + texts:
                firsts.setdefault(text.rstrip(), text)
            texts = [text for text in texts if text in firsts.values()]
        assert texts_of(self.out) == [text for text in texts if text not in val]
        assert val == [text for text in texts if text in val]
        assert len(run_prep("dropped", self.out, "--json").stdout.splitlines()) == read - len(texts)
        assert verify(str(self.out)).faults == {}

    @invariant()
    def the_last_version_stands(self):
        assert not self.whole or published(self.out) == self.whole

    def _step(self, name):
        if name == "gopher_quality":
            lenient = {"min_words": 0, "min_mean_word_chars": 0, "min_alphabetic_words": 0}
            return {"step": name, **lenient, "stop_words": ["the", "at"], "min_stop_words": 1}
        if name == "decontaminate":
            return {"step": name, "against": self.root / "blocked.txt", "ngram": 2}
        paths = {"function": f"{self.root}/block.py:keep", "watch": self.root / "blocked.txt"}
        return {"step": name, **paths}

    def _build(self, out):
        prep.build(self.root / "in", out, set=self.keys, allow_shrink=True)


TestAnyHistory = History.TestCase
TestAnyHistory.settings = settings(max_examples=30, stateful_step_count=25)
