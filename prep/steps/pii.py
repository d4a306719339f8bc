"""Replaces e-mail addresses and public IP addresses.

Each pattern starts with a fixed byte, which `re` finds quickly, and looks only a short way to
either side of it. So the time is linear whatever the text.
"""

import ipaddress
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from prep.core import keys
from prep.core.documents import Documents
from prep.core.ragged import Texts
from prep.steps.builtin import BuiltinStep

Span = tuple[int, int]

# The two bytes of a Latin, Greek or Cyrillic letter. Scripts that have no spaces must not count,
# or an address would take its sentence with it.
_FIRST, _SECOND = rb"[\xc3-\xd3]", rb"[\x80-\xbf]"
_LETTER = rb"(?:[a-z]|%b%b)" % (_FIRST, _SECOND)
_LABEL = rb"(?:[0-9-]|%b){1,63}+" % _LETTER
_DOMAIN = re.compile(rb"@(?:%b\.){1,8}(xn--[a-z0-9]{1,59}|%b{2,63})" % (_LABEL, _LETTER), re.I)
# In JSON and in code, an escape such as \n or \u003c is no part of what follows it. One that stands
# for a letter, as \u00e9 does, is.
_REVERSED_COLOUR = rb"m[0-9;]{1,12}\[(?:\x1b|(?i:b100u|b1x|330|e)\\)"  # As in a terminal's log.
_REVERSED_ESCAPE = rb"(?:[nrtbf]|[0-9a-fA-F]{4}u|[0-9a-fA-F]{2}x)\\|" + _REVERSED_COLOUR
_REVERSED_ESCAPED_LETTER = rb"(?i:[0-9a-f](?:[c-f]0|[0-9a-f][1-4])0)u\\"
_REVERSED_MAILBOX = re.compile(
    rb"(?:[.%%+'-]{0,2}+(?<!\.\.)(?:%b|(?!%b)\w|%b%b))++"
    % (_REVERSED_ESCAPED_LETTER, _REVERSED_ESCAPE, _SECOND, _FIRST)
)
_MAILBOX_BYTES = 64

# What only looks like an address. Where there is doubt, it is masked.
_NO_TOP_LEVEL_DOMAIN = re.compile(
    rb"""png|jpe?g|gif|svg|webp|js|css|json|tgz|html|txt  # logo@2x.png
    | service|socket|timer                                # getty@tty1.service
    | transpose|weights?|values|mT""",
    re.VERBOSE | re.I,
)
_MAIL_DOMAIN = re.compile(
    rb"""\.(?: com|org|net|edu|gov|info|example|co(?=\.)|ac(?=\.)
        | agency|app|biz|cloud|dev|digital|email|media|online|shop|site|studio|tech|xyz
    )(?-i:(?![a-z_]))  # Not X@pca.components_""",
    re.VERBOSE | re.I,
)
_OBJECT = re.compile(rb"@(?:self|cls|this|np|jnp|tf|torch)\.")
_AS_A_VALUE = re.compile(rb"(?:= |return )\(*\Z")
_IN_URL = re.compile(rb"""://(?:([^\s/?#@,;|"'<>\\]*):)?[^\s/?#@,;:|"'<>\\]*\Z""")
_LOGGING_IN = re.compile(rb"\b(?:ssh|sftp|ssh-copy-id)(?: -\w+(?: [^\s-]\S*)?)* \Z")
_COPYING = re.compile(rb"\b(?:scp|rsync) .*\Z")
_AT_REVISION = re.compile(rb"(?:\bgit\+\w+://|\buses: |\bgo (?:get|install) )\S*/\Z")
_REMOTE_PATH = re.compile(rb":(?:[/~]|[\w.-]+/[\w.-])")

_NEIGHBOURHOOD = 48
_IPV4_TAIL = re.compile(rb"\.(?<=\d\.)\d{1,3}\.\d{1,3}\.\d{1,3}(?!\w|\.\d)")
_REVERSED_IPV4_HEAD = re.compile(rb"\d{1,3}?(?:(?=%b)|(?!\w|\.\d))" % _REVERSED_ESCAPE)
_BEFORE_VERSION = re.compile(
    rb"""(?:
        (?:Version|_version|\b(?i:v|ver|version|release|build|firmware|rev|revision|section))s?\b
            (?:[\s\d.,:=\#"'(-]|\b(?:is|was|and|or|to|number)\b)*+  # version 1.2.3.3 or 1.2.3.4
        | \w[=<>~!]=                                                # numba==1.2.3.4
        | \b(?!(?i:ip|host|server|addr|address)-)[A-Za-z]++-        # libfoo-1.2.3.4
        | (?<![^\s(])[A-Z][A-Za-z]{2,}+/                            # Firefox/1.5.0.12
    )\Z""",
    re.VERBOSE,
)
_AFTER_VERSION = re.compile(rb"[-+~.](?:alpha|beta|rc|dev|pre|post|tar|zip|jar|exe)(?![a-z])", re.I)
_AFTER_HEADING_NUMBER = re.compile(rb"\.(?: |\xc2\xa0)[A-Z]")
# Every public IPv6 address starts with a 2 or a 3.
_IPV6_TAIL = re.compile(
    rb":(?:(?<=\b[23][0-9a-f]{3}:)|(?<=\\[nrt][23][0-9a-f]{3}:))"
    rb"[0-9a-f:]{1,33}(?:[0-9a-f]|(?<=:):)(?!\w)",
    re.I,
)
_IPV6_HEAD_BYTES = 4

# IANA's special-purpose blocks. They are spelled out, as `is_global` changes with Python's version.
_NOT_PUBLIC = """
    0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24
    192.0.2.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3
    2001::/23 2001:db8::/32 3fff::/20
"""
_NETWORKS = [ipaddress.ip_network(block) for block in _NOT_PUBLIC.split()]


@dataclass(frozen=True)
class Pii(BuiltinStep):
    """Unlike the filters, this also rewrites a pair's target."""

    emails: bool = True
    ips: bool = True
    email_replacement: str = "email@example.com"
    ip_replacement: str = "192.0.2.1"

    name = "pii"
    replayable = True
    rewrites = True
    thread_safe = True

    def key(self) -> dict[str, object]:
        return keys.corrected(super().key())  # Earlier releases took code for addresses.

    def apply(self, documents: Documents) -> Documents:
        segments = documents.segments
        masked = {
            row: new for row, text in enumerate(segments) if (new := self._mask(text)) is not text
        }
        rows = np.fromiter(masked, np.intp)
        documents = replace(documents, segments=segments.replace(rows, Texts.of(masked.values())))
        return documents.with_rest_rewritten(self._mask)

    def _mask(self, text: bytes) -> bytes:
        if self.emails:
            text = _replaced(text, _emails(text), self.email_replacement)
        if self.ips:
            text = _replaced(text, _ipv4_addresses(text), self.ip_replacement)
            text = _replaced(text, _ipv6_addresses(text), self.ip_replacement)
        return text


def _replaced(text: bytes, spans: Iterable[Span], replacement: str) -> bytes:
    """The very same object if there is nothing to replace."""
    result, done = bytearray(), 0
    for start, end in spans:
        result += text[done:start] + replacement.encode()
        done = end
    return bytes(result + text[done:]) if done else text


def _before(text: bytes, position: int, size: int) -> bytes:
    return text[max(position - size, 0) : position]


def _emails(text: bytes) -> Iterator[Span]:
    for domain in _DOMAIN.finditer(text):
        mailbox = _REVERSED_MAILBOX.match(_before(text, domain.start(), _MAILBOX_BYTES)[::-1])
        if mailbox:
            start = domain.start() - mailbox.end()
            if not (_is_login(text, start, domain) or _is_code(text, start, domain)):
                yield start, domain.end()


def _is_login(text: bytes, start: int, domain: re.Match[bytes]) -> bool:
    """As in git@github.com:a/b, scp me@host.org:/tmp, or https://me:secret@host.org."""
    before, after = _before(text, start, _MAILBOX_BYTES), text[domain.end() : domain.end() + 1]
    # A link that is only http://jane@example.org is a mistake for mailto:.
    url = _IN_URL.search(before)
    is_mistake = url and not url[1] and after not in (b"/", b":") and b"http://" in before[-7:]
    is_git = text[start : domain.start()] == b"git" and (after == b":" or b"@git" in domain[0])
    has_path = _REMOTE_PATH.match(text, domain.end()) or (after == b":" and _COPYING.search(before))
    return bool((url and not is_mistake) or is_git or has_path or _LOGGING_IN.search(before))


def _is_code(text: bytes, start: int, domain: re.Match[bytes]) -> bool:
    """A file's name, a repository at some revision, or a product of matrices."""
    if _NO_TOP_LEVEL_DOMAIN.fullmatch(domain[1]) or domain[0] == b"@self.net":
        return True
    if _MAIL_DOMAIN.search(domain[0]):
        return False
    before, is_country = _before(text, start, _NEIGHBOURHOOD), len(domain[1]) == 2
    if _AT_REVISION.search(_before(text, start, _MAILBOX_BYTES)):
        return True
    is_one_letter = domain[0][2:3] == b"."
    goes_on = text[domain.end() : domain.end() + 1] in (b"(", b"[", b"_")
    is_value = _AS_A_VALUE.search(before) and not re.search(rb"(?i)mail|author|contact", before)
    if is_country:
        return bool(_OBJECT.match(domain[0]) or (is_one_letter and goes_on))
    return bool(_OBJECT.match(domain[0]) or is_one_letter or goes_on or is_value)


def _ipv4_addresses(text: bytes) -> Iterator[Span]:
    for tail in _IPV4_TAIL.finditer(text):
        if head := _REVERSED_IPV4_HEAD.match(_before(text, tail.start(), _NEIGHBOURHOOD)[::-1]):
            start, end = tail.start() - head.end(), tail.end()
            if _is_public(text[start:end]) and not _is_version(text, start, end):
                yield start, end


def _ipv6_addresses(text: bytes) -> Iterator[Span]:
    for tail in _IPV6_TAIL.finditer(text):
        start, end = tail.start() - _IPV6_HEAD_BYTES, tail.end()
        if _is_public(text[start:end]):
            yield start, end


def _is_public(written: bytes) -> bool:
    try:
        address = ipaddress.ip_address(written.decode())
    except ValueError:
        return False
    return not any(address in network for network in _NETWORKS)


def _is_version(text: bytes, start: int, end: int) -> bool:
    return bool(
        text.endswith(b".0.0", start, end)  # Hardly ever a host.
        or _AFTER_VERSION.match(text, end)
        or (_before(text, start, 1) in b"\n" and _AFTER_HEADING_NUMBER.match(text, end))
        or _BEFORE_VERSION.search(text, max(start - _NEIGHBOURHOOD, 0), start)
    )
