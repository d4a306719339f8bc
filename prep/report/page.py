"""The report as one HTML file, with no script and nothing to fetch."""

import os
from pathlib import Path

import jinja2

from prep.core.errors import ShardmillError
from prep.core.files import write_atomically
from prep.core.printable import printable, some_of
from prep.dataset import Dataset
from prep.report import tables
from prep.report.lengths import histogram, sorted_lengths
from prep.report.summary import Summary
from prep.report.tokens import count_tokens, sample_documents, shares_by_file
from prep.tokenization import load_codec


def write_page(dataset: Dataset, summary: Summary, path: Path) -> None:
    page = render(dataset, summary).encode()
    try:
        if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
            path.write_bytes(page)
        else:
            write_atomically(Path(os.path.realpath(path)), page)
    except OSError as error:
        raise ShardmillError(
            f"Cannot write {path}: {error.strerror}. Give --html another file."
        ) from error


def render(dataset: Dataset, summary: Summary) -> str:
    train = dataset["train"]
    charts: dict[str, object] = {}
    if train.tokens:
        codec = load_codec(dataset.tokenizer_path)
        charts = {
            "histogram": histogram(sorted_lengths(train), summary.seq_len),
            "shares": shares_by_file(train),
            "frequencies": count_tokens(train, codec),
            "samples": sample_documents(train, codec),
        }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("prep.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "count": tables.count,
        "percent": tables.percent,
        "size": tables.size,
        "some_of": some_of,
        "css": "{:.3%}".format,
        "visible": _visible,
    }
    page = environment.get_template("page.html").render(charts, summary=summary, tables=tables)
    return printable(page)


def _visible(text: str) -> str:
    """A lone token, with its white space made visible."""
    return text.replace(" ", "␣").replace("\n", "↵").replace("\t", "⇥")
