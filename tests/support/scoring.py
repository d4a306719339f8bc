"""A corpus with a recipe that scores it by a function, which notes every text that it is given."""

import json

import prep
from tests.support.commands import build, run_prep
from tests.support.corpus import sentences, write_jsonl

# Its log is named by the environment, so that it is no part of what the function depends on.
FUNCTIONS = """
import json, os, zlib

def note(lines):
    with open(os.environ["SCORED_LOG"], "a") as log:
        log.writelines(json.dumps(line) + "\\n" for line in lines)

note([None])

def quality(texts, levels=2**32):
    fault = os.environ.get("FAULT")
    if fault and any(text.startswith(fault) for text in texts):
        raise RuntimeError("out of credit")
    note(texts)
    return [zlib.crc32(text.encode()) % levels for text in texts]

def last_word(texts):
    note(texts)
    return [None if "3" in text.split() else text.split()[-1] for text in texts]
"""
RECIPE = """
out = "out"
source = { train = ["in"], val_fraction = 0.1 }
tokenizer.name = "bytes"
shard.source_mb = 0.004
score.quality.function = "mine.py:quality"
"""


class Scored:
    def __init__(self, folder, monkeypatch):
        self.folder, self.out, self.recipe = folder, folder / "out", folder / "recipe.toml"
        self.texts, self._log = sentences(300), folder / "log"
        monkeypatch.setenv("SCORED_LOG", str(self._log))
        (folder / "mine.py").write_text(FUNCTIONS)
        self.recipe.write_text(RECIPE)
        self.write("a.jsonl", self.texts)

    def write(self, name, records):
        write_jsonl(self.folder / "in" / name, records)

    def define(self, source):
        """Make this `quality`."""
        (self.folder / "mine.py").write_text(f"{FUNCTIONS}\n{source}")

    def build(self, *settings, flags=(), **options):
        return build(self.recipe, *_set(settings), *flags, **options)

    def run(self, *settings, flags=()):
        return run_prep("build", self.recipe, *_set(settings), *flags)

    def noted(self):
        """The texts that were scored since the last call, and None for each time the file ran."""
        lines = self._log.read_text().splitlines() if self._log.exists() else []
        self._log.unlink(missing_ok=True)
        return list(map(json.loads, lines))

    def scored(self):
        return sorted(filter(None, self.noted()))

    def column(self, name="quality", out=None):
        """By text, for both splits."""
        dataset = prep.open_dataset(out or self.out)
        return {
            dataset[split].text(number): value
            for split in dataset
            if len(dataset[split])
            for number, value in enumerate(dataset[split].table()[name].to_pylist())
        }


def _set(settings):
    return [part for setting in settings for part in ("--set", setting)]
