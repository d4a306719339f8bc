"""Makes a small web crawl to practise on, for docs/tutorial.md.

    python practice_crawl.py FOLDER

Its good pages are the documentation that comes with Python. Among them is what real crawls are full
of: mirrors, lists of links, dead links, and spam that is written to pass filters.

    crawl/pages.warc.gz     the crawl
    good.jsonl, bad.jsonl   other pages of documentation and of spam, to teach a classifier
    heldout.jsonl           yet other documentation, to judge models by
"""

import ast
import gzip
import html
import json
import random
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

PAGE_WORDS = 150
DOCUMENTED = ast.Module, ast.ClassDef, ast.FunctionDef
SPAM = [
    "Welcome to the {adjective} place to {verb} {goods} in {town}, with {gift} for {people}.",
    "Our {people} say that we have the {adjective} {goods}, so {verb} now and get {gift}.",
    "Why wait to {verb} {goods} when {people} in {town} already have {gift}?",
    "Visit {town} to {verb} the {adjective} {goods} that money can buy.",
    "With {gift} and {goods}, {people} will be glad that they came to {town}.",
    "It is easy for {people} to {verb} {goods} of the {adjective} kind.",
]
SPAM_WORDS = {
    "adjective": ["best", "cheapest", "finest", "hottest", "newest", "biggest", "safest"],
    "verb": ["buy", "order", "rent", "win", "compare", "finance", "book", "claim"],
    "goods": ["watches", "loans", "casino chips", "diet pills", "handbags", "followers", "essays"],
    "town": ["Dallas", "Leeds", "Perth", "Denver", "Cork", "Ottawa", "Miami", "Bristol"],
    "gift": ["free shipping", "a bonus", "ten spins", "cash back", "a coupon", "big savings"],
    "people": ["customers", "members", "students", "winners", "families", "shoppers"],
}

Page = list[str]  # Its paragraphs.


def documentation() -> Iterator[Page]:
    """The paragraphs of prose in the standard library's docstrings, each once."""
    library, seen, page = Path(sysconfig.get_path("stdlib")), set[str](), Page()
    for path in sorted(library.rglob("*.py")):
        if any("test" in part or "-" in part for part in path.relative_to(library).parts):
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            docstring = isinstance(node, DOCUMENTED) and ast.get_docstring(node)
            for lines in (docstring or "").split("\n\n"):
                paragraph = " ".join(lines.split())
                if len(paragraph) > 40 and paragraph.endswith(".") and paragraph not in seen:
                    seen.add(paragraph)
                    page.append(paragraph)
                if sum(len(each.split()) for each in page) >= PAGE_WORDS:
                    yield page
                    page = []


def spam(rng: random.Random) -> Page:
    def filled(sentence: str) -> str:
        return sentence.format(**{slot: rng.choice(words) for slot, words in SPAM_WORDS.items()})

    return [filled(sentence) for sentence in rng.sample(SPAM, len(SPAM))]


def record(url: str, page: Page, status: str = "200 OK") -> bytes:
    article = "".join(f"<p>{html.escape(paragraph)}</p>" for paragraph in page)
    body = (
        f"HTTP/1.1 {status}\r\nContent-Type: text/html; charset=utf-8\r\n\r\n"
        f"<html><body><nav><a href='/'>Home</a></nav><article>{article}</article></body></html>"
    ).encode()
    head = (
        f"WARC/1.0\r\nWARC-Type: response\r\nWARC-Target-URI: {url}\r\n"
        f"WARC-Date: 2026-01-01T00:00:00Z\r\nContent-Length: {len(body)}\r\n"
        "Content-Type: application/http; msgtype=response\r\n\r\n"
    )
    return gzip.compress(head.encode() + body + b"\r\n\r\n", mtime=0)


def main(folder: Path) -> None:
    rng, pages = random.Random(0), list(documentation())
    rng.shuffle(pages)
    held_out, good, pages = pages[:60], pages[60:160], pages[160:]
    bad = [spam(rng) for _ in good]

    records = [record(f"https://docs.example/{n}", page) for n, page in enumerate(pages)]
    records += [record(f"https://deals{n % 7}.example/{n}", spam(rng)) for n in range(5000)]
    for n, page in enumerate(pages[:100]):
        records.append(record(f"https://mirror.example/{n}", [*page, f"Mirrored on day {n}."]))
        records.append(record(f"https://links.example/{n}", [line[:30] for line in page]))
        records.append(record(f"https://gone.example/{n}", ["Not found."], "404 Not Found"))
    rng.shuffle(records)

    (folder / "crawl").mkdir(parents=True, exist_ok=True)
    (folder / "crawl/pages.warc.gz").write_bytes(b"".join(records))
    for name, chosen in ("good", good), ("bad", bad), ("heldout", held_out):
        lines = (json.dumps({"text": "\n\n".join(page)}) + "\n" for page in chosen)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    print(f"{len(records):,} pages in {folder / 'crawl'}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
