import pytest

from tests.support.corpus import SMALL_UNITS, build_small, published, sentences, write_jsonl
from tests.support.faults import Trap


class Update:
    """A dataset with one version published, whose source has since grown by nine units."""

    def __init__(self, folder, out):
        self.source, self.out, self.trap = folder / "in", out, Trap(folder / "trap")
        self.settings = ("--set", "pack.mode=best_fit", "--set", "clean.dedup=true")
        write_jsonl(self.source / "a.jsonl", sentences(100))
        self._build(out)
        self.old = published(out)
        write_jsonl(self.source / "b.jsonl", sentences(400, seed=1) + sentences(5))
        write_jsonl(self.source / "c.jsonl", ["TRAP"])  # The smallest unit starts last.
        self.units = self._build(folder / "clean")["units"]["built"]
        self.new = published(folder / "clean")
        self.args = (self.source, "--out", out, *SMALL_UNITS, *self.settings)

    def rerun(self):
        """Check that the old version stands and a rerun is clean. Returns the units it built."""
        assert published(self.out) in (self.old, self.new)
        done = self._build(self.out)
        assert published(self.out) == self.new
        return done["units"]["built"]

    def _build(self, out):
        return build_small(self.source, out, *self.settings, *self.trap.args)


@pytest.fixture
def update_at(tmp_path):
    return lambda out: Update(tmp_path, out)


@pytest.fixture
def update(tmp_path, update_at):
    return update_at(tmp_path / "out")
