"""The page of `prep inspect --html`, parsed."""

from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

from tests.support.commands import run_prep


class Tree(HTMLParser):
    """Parses a page, and insists that its tags balance."""

    def __init__(self):
        super().__init__()
        self.builder, self.open = TreeBuilder(), []

    def handle_starttag(self, tag, attributes):
        self.builder.start(tag, dict(attributes))
        self.open.append(tag)
        if tag in ("meta", "br"):
            self.handle_endtag(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag
        self.builder.end(tag)

    def handle_data(self, data):
        if self.open:
            self.builder.data(data)


def page_of(data, *flags, where=None):
    path = data.parent / "pages/report.html"
    done = run_prep("inspect", where or data, "--html", path, *flags)
    assert done.returncode == 0, done.stderr
    tree = Tree()
    tree.feed(path.read_bytes().decode())
    return tree.builder.close()


def items(page, section):
    return ["".join(item.itertext()).split() for item in page.findall(f".//*[@id='{section}']//li")]


def text_of(element):
    return " ".join("".join(element.itertext()).split())


def quotes(element):
    """For each side of a limit, its quotes' labels and texts."""
    return [
        [(quote.findtext("cite/b"), quote.findtext("blockquote")) for quote in side.findall("div")]
        for side in element.iter("div")
        if side.get("class", "").startswith("side")
    ]
