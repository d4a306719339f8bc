"""`prep inspect --html`: the report as one file, with no script and nothing to fetch.

Each module here prepares one part of the page, and the templates lay them out: quality.html what
was kept and why, and tokens.html what the trainer gets.
"""

import os
from pathlib import Path

import jinja2

from prep.core.errors import ShardmillError
from prep.core.files import write_atomically
from prep.core.printable import printable, some_of
from prep.core.tables import count, percent, size
from prep.dataset import Dataset
from prep.report import tables
from prep.report.lengths import sorted_lengths
from prep.report.page.files import shares_by_file
from prep.report.page.funnel import funnel_bars
from prep.report.page.length_chart import histogram
from prep.report.page.rules import describe_rules
from prep.report.page.scores import describe_scores
from prep.report.page.tokens import count_tokens, sample_documents
from prep.report.page.values import describe_values
from prep.report.quotable import Quoting, drop_log
from prep.report.summary import Summary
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
    log = drop_log(dataset)
    quoting = Quoting.of(dataset, log)
    charts: dict[str, object] = {
        "scores": [],
        "columns": [],
        "may_quote": quoting.dataset,
        "funnel": funnel_bars(summary.records.funnel),
        "filters": describe_rules(dataset, log, quoting),
    }
    if train.tokens:
        codec = load_codec(dataset.tokenizer_path)
        charts |= {
            "scores": describe_scores(dataset, log, quoting),
            "columns": describe_values(train) if quoting.dataset else [],
            "histogram": histogram(sorted_lengths(train), summary.seq_len),
            "shares": shares_by_file(train),
            "frequencies": count_tokens(train, codec),
            "samples": sample_documents(train, codec) if quoting.dataset else [],
        }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "count": count,
        "percent": percent,
        "size": size,
        "number": tables.number,
        "some_of": some_of,
        "css": "{:.3%}".format,
        "visible": _visible,
    }
    page = environment.get_template("page.html").render(charts, summary=summary, tables=tables)
    return printable(page)


def _visible(text: str) -> str:
    """A lone token, with its white space made visible."""
    return text.replace(" ", "␣").replace("\n", "↵").replace("\t", "⇥")
