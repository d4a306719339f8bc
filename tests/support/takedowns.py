"""A corpus with a document to take down. With the `bytes` tokenizer its ids are plain to see."""

import shutil

import xxhash

from tests.support.corpus import (
    sentences,
)
from tests.support.nightly import Nightly

SECRET = "Jane lives at 12 Kettle Road, and her boat is the red one by the third lamp at the quay"
TEXTS = [*sentences(100), SECRET, *sentences(100, 1)]


def hash_of(text):
    return xxhash.xxh3_128_hexdigest(text.encode())


class Site(Nightly):
    """A corpus, a list of hashes and what is built from them."""

    def __init__(self, folder, kind):
        super().__init__(folder, kind)
        self.list = folder / "takedowns.txt"
        self.where = ", in the source web" * self.is_mix  # As a purge names a finding.
        self.write(TEXTS)
        self.exclude()

    def exclude(self, *texts):
        self.list.write_text("".join(f"{hash_of(text)}\n" for text in texts))

    def run(self, *flags):
        return super().run("--set", f"clean.exclude={self.list}", *flags)

    build = Nightly.rebuild

    def clean_build(self, *flags):
        clean = self.out.with_name("clean")
        shutil.rmtree(clean, ignore_errors=True)
        self.build(*flags, "--out", clean)
        return self.published(clean)

    def take_down(self, *flags):
        """The versions before and after."""
        before = self.build(*flags)["version"]
        self.exclude(SECRET)
        return before, self.build(*flags)["version"]


LOWER, UNLISTED = ("--set", "clean.lowercase=true"), ("--set", "clean.exclude=")
