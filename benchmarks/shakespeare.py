"""Train on Tiny Shakespeare with nanoGPT's CPU budget. Exits 1 if the loss is above 1.65.

.venv/bin/python benchmarks/shakespeare.py tinyshakespeare.txt [trainer flags]
"""

import json
import sys
import tempfile
from pathlib import Path

from prep.cli import main as prep
from trainer.train import main as train

CUT = 1_003_854
BUDGET = ["--model", "tiny", "--steps", "2000", "--global-batch", "12", "--seq-len", "64"]
TARGET = 1.65


def main(corpus, *flags):
    text = Path(corpus).read_bytes()
    with tempfile.TemporaryDirectory() as work:
        Path(work, "train.txt").write_bytes(text[:CUT])
        Path(work, "val.txt").write_bytes(text[CUT:])
        build = ["build", f"{work}/train.txt", "--val", f"{work}/val.txt", "--out", f"{work}/data"]
        if code := prep([*build, "--tokenizer", "bytes", "--text-mode", "file"]):
            return code
        if code := train(["--shards", f"{work}/data", "--out", f"{work}/run", *BUDGET, *flags]):
            return code
        last = Path(work, "run", "metrics.jsonl").read_text().splitlines()[-1]
    loss = json.loads(last)["val_loss"]
    print(f"validation loss: {loss:.4f} (target: at most {TARGET})")
    return 0 if loss <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 1 else __doc__)
