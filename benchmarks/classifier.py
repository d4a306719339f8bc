"""`prep classifier train` against the fastText library's training, on documents that neither saw.

    python -m benchmarks.classifier GOOD BAD --peers PYTHON [--mb N]

Both get the same 70% of each source's distinct documents, and the library scores the rest with
each model. "Tuned" has ten times DCLM's learning rate and five times its epochs.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import fasttext
from sklearn.metrics import accuracy_score, roc_auc_score

from benchmarks.pages import MB, read_pages

TRAIN_WITH_THE_LIBRARY = """
import sys, fasttext
text, out, rate, epochs = sys.argv[1:]
settings = {"wordNgrams": 2, "lr": float(rate), "epoch": int(epochs), "thread": 1, "verbose": 0}
fasttext.train_supervised(text, **settings).save_model(out)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("good")
    parser.add_argument("bad")
    parser.add_argument("--peers", required=True, help="a Python whose fasttext can train")
    parser.add_argument("--mb", type=int, default=20, help="the most text of each source")
    args = parser.parse_args()

    labels = {
        page.decode().replace("\n", " "): label
        for label in ("good", "bad")
        for page in read_pages(getattr(args, label), args.mb * MB)
    }
    texts = random.Random(0).sample(list(labels), len(labels))
    train, test = texts[: len(texts) * 7 // 10], texts[len(texts) * 7 // 10 :]
    ours = [sys.executable, "-m", "prep", "classifier", "train", "--out", "model.bin"]
    library = [os.path.abspath(args.peers), "-c", TRAIN_WITH_THE_LIBRARY, "all.txt", "model.bin"]
    commands = {
        "shardmill": [*ours, "--good", "good.jsonl", "--bad", "bad.jsonl"],
        "The library, with DCLM's settings": [*library, "0.1", "5"],
        "The library, tuned": [*library, "1", "25"],
    }
    # With fewer than ten threads, the library leaves part of its matrix as malloc gave it.
    env = os.environ | {"MALLOC_PERTURB_": "255"}
    print(f"{len(train):,} documents to train on, and {len(test):,} to test on\n")
    print("| | AUC | Accuracy |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as work:
        Path(work, "all.txt").write_text("".join(f"__label__{labels[t]} {t}\n" for t in train))
        for label in "good", "bad":
            lines = (json.dumps({"text": text}) + "\n" for text in train if labels[text] == label)
            Path(work, f"{label}.jsonl").write_text("".join(lines))
        truth = [labels[text] == "good" for text in test]
        for name, command in commands.items():
            subprocess.run(command, cwd=work, env=env, check=True, stdout=subprocess.DEVNULL)
            predict = fasttext.load_model(f"{work}/model.bin").predict
            scores = [dict(zip(*predict(t, k=-1), strict=True))["__label__good"] for t in test]
            accuracy = accuracy_score(truth, [score > 0.5 for score in scores])
            print(f"| {name} | {roc_auc_score(truth, scores):.3f} | {accuracy:.3f} |")


if __name__ == "__main__":
    main()
