"""Marks repeated paragraphs with dolma's Rust deduplicator, and prints the CPU seconds it took.

    python dolma_paragraphs.py DOCUMENTS OUT NGRAM

DOCUMENTS is a folder of that name. With an NGRAM of 0, whole paragraphs are compared.
"""

import json
import sys
import time
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path

documents, out, ngram = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
# Only the extension is loaded. The rest of the package needs libraries that no longer install.
spec = PathFinder.find_spec("dolma.dolma", find_spec("dolma").submodule_search_locations)
spec.loader.exec_module(rust := module_from_spec(spec))

files = sorted(documents.glob("*.jsonl"))
paragraphs = {"attribute_name": "repeated"}
if ngram:
    paragraphs["by_ngram"] = {"ngram_length": ngram, "stride": 1, "overlap_threshold": 0.8}
bytes_an_entry = 6 if ngram else 100  # A word, or a paragraph.
config = {
    "documents": list(map(str, files)),
    "dedupe": {"name": "repeated", "paragraphs": paragraphs, "skip_empty": True},
    "bloom_filter": {
        "file": str(out / "filter"),
        "read_only": False,
        "size_in_bytes": 0,
        "estimated_doc_count": sum(file.stat().st_size for file in files) // bytes_an_entry,
        "desired_false_positive_rate": 0.01,
    },
    "work_dir": {"input": str(out / "in"), "output": str(out / "out")},
    "processes": 1,
}
started = time.process_time()
rust.deduper_entrypoint(json.dumps(config))
print(time.process_time() - started)
