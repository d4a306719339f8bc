"""datatrove's pipeline from WET or, with --html, WARC files to tokens, a task for each core.

It does not shuffle. Its language filter would fetch a fastText model. CLD2 takes its place: that
needs no download, takes less time, and passes nearly the same pages as shardmill does.
"""

import contextlib
import os
import sys

import pycld2
import spacy
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import filters
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.formatters import PIIFormatter
from datatrove.pipeline.readers import WarcReader
from datatrove.pipeline.tokens import DocumentTokenizer

# Out here, since each worker imports this file anew.
if "--word-cache" in sys.argv:
    spacy.Language.memory_zone = lambda _: contextlib.nullcontext()


class English(filters.base_filter.BaseFilter):
    def filter(self, document):
        with contextlib.suppress(pycld2.error):
            _, _, details = pycld2.detect(document.text, isPlainText=True, bestEffort=True)
            return any(code == "en" and percent >= 65 for _, code, percent, _ in details)
        return False


if __name__ == "__main__":
    corpus, out, tokenizer_json = sys.argv[1:4]
    cores = len(os.sched_getaffinity(0))
    pipeline = [
        WarcReader(corpus),
        # The pages are copies of a few, whose paragraphs trafilatura would take for boilerplate.
        *([Trafilatura(deduplicate=False)] if "--html" in sys.argv else []),
        English(),
        filters.GopherRepetitionFilter(),
        filters.GopherQualityFilter(),
        filters.C4QualityFilter(filter_no_terminal_punct=False),
        filters.FineWebQualityFilter(),
        PIIFormatter(),
        DocumentTokenizer(
            out,
            tokenizer_name_or_path=tokenizer_json,
            eos_token="<|endoftext|>",
            shuffle_documents=False,
        ),
    ]
    LocalPipelineExecutor(pipeline, tasks=cores, workers=cores, logging_dir=f"{out}/logs").run()
