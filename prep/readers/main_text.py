"""The main text of an HTML page, by Resiliparse or by trafilatura.

Both leave out some elements wherever they stand, even in the middle of a sentence. So those that
belong to the article are first turned into plain ones. CSS selectors find the few candidates,
since visiting every element from Python would cost many times the extraction.
"""

import html as entities
import re
import warnings
from typing import Any

from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.html import HTMLTree

from prep.readers.page_limits import depth_limit

Node = Any

# Resiliparse takes any lone character of three bytes for an icon, such as the の between two links.
# It is given a second one, which Unicode reserves for such uses. Bullets and dingbats are icons.
_PADDING = "\ufdd0"
_NO_ICON = (
    "[\u0800-\u1fff\u2010-\u2021\u2023-\u2033\u2070-\u22ff\u2c00-\ud7ff\uf900-\ufdcf\uff00-\uffef]"
)
_LONE_CHARACTER = re.compile(rf">\s*+({_NO_ICON}|&(?!nbsp)#?\w++;)(?=\s*+<)", re.A)

_MARKED_AS_METADATA = (
    "p :is([rel=tag], [rel=author], [itemprop=author], [itemprop=url], [aria-expanded=false])"
)
_LISTS = "p + ul, p + * + ul, body > ul, body > * > ul, body > * > * > ul"
_CANDIDATES = (
    f"rt, rp, sup, sub, msup, mfrac, time, button, label, figure, {_LISTS}, {_MARKED_AS_METADATA}"
)
_HIDING_ATTRIBUTES = ("class", "id", "style", "hidden", "aria-hidden")
_INLINE = frozenset(
    """a abbr acronym b bdi big cite code data del dfn em font i ins kbd mark nobr q ruby s samp
    small span strong sub sup time tt u var wbr""".split()  # noqa: SIM905
)
_MOST_INLINE_STEPS = 6

_EXPONENT = re.compile(r"[-+−–]?(?:\d+(?:[.,]\d+)?|\w)|(\(.*\))|([-+−–]?\w.*)", re.S)
_ABBREVIATION = re.compile(r"[^\W\d_]{2,}\.?|[ºª]")  # As in 1st, Mme and TM.
_SENTENCE_END = tuple(".!?…。！？")
_LONGER_THAN_A_BYLINE = 40  # Characters.

_SHALLOW = "body > *, body > * > *, body > * > * > *"
_IN_ARTICLE = "article *, main *, h1 + *, h2 + *, h3 + *, h4 + *, pre + *, body > :only-child"
_AFTER_PROSE = "p + *, p + :is(h2, h3, h4) + *"
_MOST_LINKED = 0.5  # Of the text of a list in an article.


def main_text(html: str, extractor: str) -> str | None:
    """None if the page is nested too deep."""
    by_trafilatura = extractor == "trafilatura"
    tree = HTMLTree.parse(html if by_trafilatura else _LONE_CHARACTER.sub(_padded, html))
    if not (tree.document and tree.body):
        return ""
    if tree.document.query_selector(" > ".join("*" * depth_limit(html))):
        return None
    # Inner elements come first, so that an outer one is judged as it will be read.
    for element in reversed(dict.fromkeys(tree.body.query_selector_all(_CANDIDATES).values())):
        _MENDERS.get(element.tag or "", _keep_in_sentence)(tree, element)
    if by_trafilatura:
        with warnings.catch_warnings(action="ignore"):  # Of what its downloader would need.
            import trafilatura

        return trafilatura.extract(str(tree), include_comments=False) or ""
    return extract_plain_text(tree, main_content=True, alt_texts=False).replace(_PADDING, "")


def _padded(found: re.Match[str]) -> str:
    is_icon = found[1][0] == "&" and not re.fullmatch(_NO_ICON, entities.unescape(found[1]))
    return found[0] if is_icon else found[0] + _PADDING


def _text(node: Node) -> str:
    return str(node.text or "").replace(_PADDING, "")


def _beside(node: Node, side: str) -> str:
    """The nearest text in the same line. `side` is "prev" or "next"."""
    for _ in range(_MOST_INLINE_STEPS):
        if (sibling := getattr(node, side)) is None:
            if (node := node.parent).tag not in _INLINE:
                break
        elif (node := sibling).tag == "#comment":  # React puts one beside each value.
            continue
        elif node.tag not in _INLINE and node.tag != "#text":
            break
        elif (text := _text(node)).strip():
            return text
    return ""


def _rename(tree: HTMLTree, element: Node, tag: str) -> None:
    plain: Node = tree.create_element(tag)
    for name in _HIDING_ATTRIBUTES:
        if element.hasattr(name):
            plain.setattr(name, element.getattr(name) or "")
    while (child := element.first_child) is not None:
        plain.append_child(child)
    element.parent.replace_child(plain, element)


def _keep_in_sentence(tree: HTMLTree, element: Node) -> None:
    """The date of a byline, or a button after the last full stop, is still left out."""
    before, after = (" ".join(_beside(element, side).split()) for side in ("prev", "next"))
    if element.tag == "time":
        is_entry = element.parent.tag in ("td", "th", "dd", "dt") or after.startswith(":")
        in_heading = bool(before or after) and element.parent.tag in ("h1", "h2", "h3")
        keep = is_entry or in_heading or _is_in_prose(element, before, after)
    elif element.tag in ("button", "label"):
        is_afterthought = not after and before.endswith(_SENTENCE_END)
        keep = not is_afterthought and _is_in_prose(element, before, after)
    else:
        runs_on = after.lstrip(", ")[:1].islower() or len(before + after) >= _LONGER_THAN_A_BYLINE
        keep = runs_on or (before[-1:].isalnum() and after[:1].isalnum())
    if keep:
        _rename(tree, element, "span")


def _is_in_prose(element: Node, before: str, after: str) -> bool:
    if not (before or after):
        return False
    has_full_stop = any(mark in after for mark in _SENTENCE_END)
    runs_on = after[:1].isalpha() and (not after[0].isupper() or element.parent.tag == "li")
    return has_full_stop or runs_on or len(before + after) >= _LONGER_THAN_A_BYLINE


def _drop_reading(tree: HTMLTree, element: Node) -> None:
    """A reading above a Japanese word would say the word twice."""
    element.parent.remove_child(element)


def _mark_superscript(tree: HTMLTree, element: Node) -> None:
    """10^6, e^(i+1), and [3] for the link to a footnote."""
    if element.matches("sup sup sup"):  # Left open, so each holds the rest of the page.
        return
    text, base = _text(element).strip(), _beside(element, "prev")[-1:]
    found = _EXPONENT.fullmatch(text)
    if not (found and base.strip()) or _ABBREVIATION.fullmatch(text):
        return
    if element.query_selector("a") or element.parent.tag == "a":
        _enclose(tree, element, "[", "]")
    elif found[2]:
        _enclose(tree, element, "^(", ")")
    else:
        _enclose(tree, element, "^")


def _mark_subscript(tree: HTMLTree, element: Node) -> None:
    """H2O reads well as it is, but 101 in base 2 is not 1012."""
    if _text(element)[:1].isdigit() and _beside(element, "prev")[-1:].isdigit():
        _enclose(tree, element, "_")


def _mark_operator(tree: HTMLTree, element: Node) -> None:
    """A power or a fraction in MathML."""
    first = element.first_element_child
    if first is None or (second := first.next_element) is None:
        return
    second.before(tree.create_text_node("^" if element.tag == "msup" else "/"))
    for part in (second,) if element.tag == "msup" else (first, second):
        if part.query_selector("* + *"):
            _enclose(tree, part, "(", ")")


def _enclose(tree: HTMLTree, element: Node, opening: str, closing: str = "") -> None:
    element.prepend(tree.create_text_node(opening))
    if closing:
        element.append(tree.create_text_node(closing))
    _rename(tree, element, "span")


def _keep_figure_of_text(tree: HTMLTree, element: Node) -> None:
    """Blogs put their tables, code and quotations in figures."""
    if element.query_selector("table, pre, blockquote:not([class*=tweet], [class*=instagram])"):
        _rename(tree, element, "div")


def _keep_plain_list(tree: HTMLTree, element: Node) -> None:
    """Resiliparse takes a list for a menu if it is near the top of the tree, or a fifth links."""
    is_plain = not element.query_selector("a")
    if not (element.matches(_AFTER_PROSE) or (is_plain and _is_amid_text(element))):
        return
    links = element.query_selector_all("a").values()
    if sum(map(_letters, links)) > _MOST_LINKED * _letters(element):
        return
    for link in links:
        _rename(tree, link, "span")
    while element.matches(_SHALLOW):
        wrapper: Node = tree.create_element("div")
        element.parent.replace_child(wrapper, element)
        wrapper.append_child(element)


def _is_amid_text(element: Node) -> bool:
    following = element.next_element
    return bool(element.matches(_IN_ARTICLE)) or (following is not None and following.tag == "p")


def _letters(element: Node) -> int:
    return len("".join(_text(element).split()))


_MENDERS = {
    "rt": _drop_reading,
    "rp": _drop_reading,
    "sup": _mark_superscript,
    "sub": _mark_subscript,
    "msup": _mark_operator,
    "mfrac": _mark_operator,
    "figure": _keep_figure_of_text,
    "ul": _keep_plain_list,
}
