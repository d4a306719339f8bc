"""The usual way to prepare chats: `datasets.map` over `apply_chat_template`. It makes no masks."""

import os
import sys
from pathlib import Path

import datasets
from transformers import PreTrainedTokenizerFast

corpus, out = map(Path, sys.argv[1:3])
# The same engine as AutoTokenizer's, which for some models leaves out parts of tokenizer.json.
tokenizer = PreTrainedTokenizerFast.from_pretrained(sys.argv[3])
cores = len(os.sched_getaffinity(0))
files = sorted(map(str, corpus.glob("*.jsonl")))
rows = datasets.Dataset.from_json(files, cache_dir=str(out / "cache"), num_proc=cores)
rows.map(
    lambda batch: {"ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)},
    batched=True,
    remove_columns=rows.column_names,
    num_proc=cores,
    cache_file_name=str(out / "ids.arrow"),
)
