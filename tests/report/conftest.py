import json

import pytest

from tests.support.commands import build


@pytest.fixture
def built(tmp_path):
    """Builds `files` (name -> texts or records) with the `bytes` tokenizer: a token is a byte."""

    def run(files, *settings):
        for name, items in files.items():
            records = [{"text": item} if isinstance(item, str) else item for item in items]
            path = tmp_path / "corpus" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(json.dumps(record) + "\n" for record in records))
        flags = [part for key in ("source.val_fraction=0", *settings) for part in ("--set", key)]
        build(
            *(tmp_path / "corpus", "--out", tmp_path / "data", "--tokenizer", "bytes"),
            *("--executor", "inline", *flags),
        )
        return tmp_path / "data"

    return run
