"""The random histories of test_any_history.py, with kept fields, scores and a selection.

Beside all that is checked there, no text is scored twice unless something was lost in between.
"""

import json
import math
import os
from unittest import mock
from zlib import crc32

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import rule

import prep
from prep.versions.verify import verify
from tests.builder.test_any_history import History, MixHistory, lasting_files
from tests.support.commands import run_prep

pytestmark = pytest.mark.slow

# `quote` and the field `copy` put each text into a column, which a purge has to clear too.
FUNCTIONS = """
import json, os, zlib

def note(name, texts):
    with open(os.environ["SCORED_LOG"], "a") as log:
        log.writelines(json.dumps([name, text]) + "\\n" for text in texts)

def level(texts):
    note("level", texts)
    return [zlib.crc32(text.encode()) % 6 or None for text in texts]

def quote(texts):
    note("quote", texts)
    return texts
"""


def level(text):
    return crc32(text.encode()) % 6 or None


class Scores:
    """To be mixed into a `History`."""

    def __init__(self):
        super().__init__()
        self.log, self.scored = self.root / "scored.log", set()
        self.stack.enter_context(mock.patch.dict(os.environ, SCORED_LOG=str(self.log)))
        (self.root / "scores.py").write_text(FUNCTIONS)
        self.keys["source.keep_fields"] = ["copy"]
        self.change_scores(name="level", quote=True)

    @rule(name=st.sampled_from(["level", "renamed"]), quote=st.booleans())
    def change_scores(self, name, quote):
        scores = {name: "level"} | ({"quote": "quote"} if quote else {})
        self.keys["score"] = {
            n: {"function": f"{self.root}/scores.py:{f}"} for n, f in scores.items()
        }
        self.name = name
        self.change_selection(least=None, share=0.8, tokens=None)

    @rule(
        least=st.sampled_from([None, 2]),
        share=st.sampled_from([None, 0.5, 1]),
        tokens=st.sampled_from([None, None, 400]),
    )
    def change_selection(self, least, share, tokens):
        self.least, self.share, self.tokens = least, share, tokens
        self.keys["select.where"] = least and [[self.name, ">=", least]]
        self.keys |= {"select.top": share and {self.name: share}, "select.tokens": tokens}

    # After any of these, scores may rightly be gone.

    @rule()
    def collect_garbage(self):
        super().collect_garbage()
        self.scored.clear()

    @rule(steps=st.integers(0, 25))
    def take_down(self, steps):
        super().take_down(steps=steps)
        self.scored.clear()

    @rule(which=st.integers(0, 999))
    def lose_a_file(self, which):
        if files := sorted([*self.out.glob("**/shards/*"), *self.out.glob("**/columns/*")]):
            files[which % len(files)].unlink()
            self.whole, self.scored = {}, set()

    @rule(writes=st.integers(0, 80))
    def interrupted_build(self, writes):
        super().interrupted_build(writes=writes)

    @rule()
    def build_and_collect_garbage(self):
        self.build()
        self.collect_garbage()
        run_prep("gc", self.root / "clean", "--keep", 1)  # It has the pieces of its columns.
        assert lasting_files(self.out) == lasting_files(self.root / "clean")

    @rule()
    def build(self):
        self._build(self.out)
        self.whole = self._published(self.out)
        assert self.whole == self._clean_build()
        dropped, firsts = 0, {}
        for folder, names in self._datasets().items():
            texts = [text for name in sorted(names) for text in self.files[name]]
            left, known = self._filtered(texts), set(firsts)
            left = self._deduplicated(left, [*filter(self._is_held_out, left)], firsts)
            train, val = self._selected(left)
            kept = self._texts(folder, "train")
            if self.tokens:
                assert sum(len(text.encode()) + 1 for text in kept) <= self.tokens
                train = [text for text in train if text in kept]
            assert (kept, self._texts(folder, "val")) == (train, val)
            table = prep.open_dataset(folder)["train"].table().to_pydict()
            assert (table["copy"], table[self.name]) == (kept, list(map(level, kept)))
            assert table.get("quote", kept) == kept
            for key in firsts.keys() - known:  # What it did not publish displaces nothing.
                if firsts[key] not in train + val:
                    del firsts[key]
            dropped += len(texts) - len(train + val)
        assert len(run_prep("dropped", self.out, "--json").stdout.splitlines()) == dropped
        assert verify(str(self.out)).faults == {}

    def _selected(self, texts):
        texts = [text for text in texts if (level(text) or 0) >= (self.least or 0)]
        val = [text for text in texts if self._is_held_out(text)]
        train = [text for text in texts if text not in val]
        if not self.share:
            return train, val

        def rank(n):
            return -level(train[n]), bytes.fromhex(self._hash(train[n]))[:7:-1]

        ranked = sorted((n for n, text in enumerate(train) if level(text)), key=rank)
        best = ranked[: math.ceil(round(self.share * len(train), 6))]
        cutoff = level(train[best[-1]])
        return [train[n] for n in sorted(best)], [t for t in val if (level(t) or 0) >= cutoff]

    def _build(self, out, **keys):
        """Only a build that ends counts, since a kill loses the scores that were not yet saved."""
        self.log.write_text("")
        super()._build(out, **keys)
        if out == self.out:
            new = [tuple(json.loads(line)) for line in self.log.read_text().splitlines()]
            assert len(set(new) - self.scored) == len(new)
            self.scored.update(new)

    def _record(self, text):
        return {"text": text, "copy": text}


class ScoredHistory(Scores, History):
    pass


class ScoredMixHistory(Scores, MixHistory):
    pass


TestAnyHistoryOfScores = ScoredHistory.TestCase
TestAnyHistoryOfScores.settings = settings(max_examples=5, stateful_step_count=20)
TestAnyHistoryOfAScoredMix = ScoredMixHistory.TestCase
TestAnyHistoryOfAScoredMix.settings = settings(max_examples=3, stateful_step_count=20)
