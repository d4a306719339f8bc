"""`frozen/` holds a format 1 run, stopped after step 4, and its data. Never write it again.

Every release must resume it, and reach the losses that the release that wrote it did.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.training import call, losses, metrics, train
from trainer import sample


def test_a_format_1_checkpoint_resumes_to_the_same_losses(tmp_path):
    frozen = shutil.copytree(Path(__file__).parent / "frozen", tmp_path / "frozen")
    out, expected = frozen / "run", json.loads((frozen / "expected.json").read_text())
    assert call(sample.main, out, "--prompt", "7 times").stdout.startswith("7 times")
    done = train("--shards", frozen / "data", "--out", out, "--device", "cpu")
    assert "resuming after step 4" in done.stderr
    assert losses(out) == pytest.approx(expected["losses"], abs=1e-4)
    assert metrics(out)[-1]["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-4)
