"""datatrove's own pipeline, with one task a core and its shuffling turned off."""

import os
import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    corpus, out, tokenizer_json = sys.argv[1:]
    cores = len(os.sched_getaffinity(0))
    tokenize = DocumentTokenizer(
        out,
        tokenizer_name_or_path=tokenizer_json,
        eos_token="<|endoftext|>",
        shuffle_documents=False,
    )
    pipeline = [JsonlReader(corpus, glob_pattern="**/*.jsonl"), tokenize]
    LocalPipelineExecutor(pipeline, tasks=cores, workers=cores, logging_dir=f"{out}/logs").run()
