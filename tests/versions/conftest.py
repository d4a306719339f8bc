import pytest

from tests.support.corpus import build_small, sentences, write_jsonl


class Nightly:
    """A dataset whose one source file is rewritten before each build."""

    def __init__(self, folder):
        self.source, self.out = folder / "in.jsonl", folder / "out"

    def build(self, night, *args):
        write_jsonl(self.source, sentences(100, seed=night))
        return build_small(self.source, self.out, "--val-fraction", 0, *args)


@pytest.fixture
def nightly(tmp_path):
    return Nightly(tmp_path)
