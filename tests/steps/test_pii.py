from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep.steps.pii import Pii
from tests.support.steps import as_pairs, kept, outcomes

MARKED = Pii(email_replacement="<E>", ip_replacement="<IP>")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Write to jane.doe+news@mail.example.co.uk.", "Write to <E>."),
        ("<a@b.io>,'o'neil@B.COM';mailto:x_1@a-b.de?cc=y@z.fr", "<<E>>,'<E>';mailto:<E>?cc=<E>"),
        ("more...josé@correo.es or иван@почта.рф", "more...<E> or <E>"),
        ("请发邮件到li@example.cn获取信息", "请发邮件到<E>获取信息"),
        (r"To:\nmara@b.io\tjos\u00e9@b.es \u003cli@b.cn\u003e", r"To:\n<E>\t<E> \u003c<E>\u003e"),
        (r"From:\n8.8.8.8\n2606:4700::1111", r"From:\n<IP>\n<IP>"),
        ("mara@harbour.org:hunter2 git@harbour.org", "<E>:hunter2 <E>"),
        ("http://a.io/?to=jo@b.io http://a.io,jo@b.io", "http://a.io/?to=<E> http://a.io,<E>"),
        ("http://jo@gmail.com jo@firma.de(Jo) ada@np.edu.sg", "http://<E> <E>(Jo) <E>"),
        ("email = jo@studio.photography, or jo@harbour.orgPhone", "email = <E>, or <E>"),
        ("owner = jo@harbour.dev, or jo@harbour.media[1]", "owner = <E>, or <E>[1]"),
        ("\x1b[1mjo@b.io \\033[0;32m8.8.8.8", "\x1b[1m<E> \\033[0;32m<IP>"),
        ("8.8.8.8", "<IP>"),
        ("From 93.184.216.34:443, or (1.1.1.1).", "From <IP>:443, or (<IP>)."),
        ("http://93.184.216.34/a ip=9.9.9.9 root@9.9.9.9", "http://<IP>/a ip=<IP> root@<IP>"),
        ("9.9.9.1-9.9.9.7 and host-9.9.9.9", "<IP>-<IP> and host-<IP>"),
        ("The new version runs on 9.9.9.9 now", "The new version runs on <IP> now"),
        ("conversion 9.9.9.9, if ip == 9.9.9.9", "conversion <IP>, if ip == <IP>"),
        ("At 2606:4700:4700::1111: or [2A00:1450:0:1:2:3:4:5]:80.", "At <IP>: or [<IP>]:80."),
    ],
)
def test_addresses_are_replaced(text, expected):
    assert kept(MARKED, text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "10.0.0.1 127.0.0.1 192.168.1.20 172.16.5.4 169.254.1.1 100.64.0.1 255.255.255.0 224.0.0.1",
        "::1 fe80::1 2001:db8::7 at 2024:12:30 or 2024:12:30:45",
        "version 1.2.3.4",
        "Versions 1.2.3.4, 1.2.3.5 and 2.0.1.1",
        "VERSION: 1.2.3.4; AssemblyVersion=4.1.2.3; v1.2.3.4; ver. 1.2.3.4; build 5.2.3.4",
        "numba==1.2.3.4 libfoo-1.2.3.4 1.2.3.4-beta2 1.2.3.4.tar.gz 1.2.3.4b",
        "6.1.2.1. Security updates\n6.1.2.2. Stable updates",
        "Firefox/1.5.0.12 and Chrome 120.0.0.0",
        "1.3.6.1.4.1 or 300.1.2.3 or 1.2.3.456 or 01.02.03.04",
        "@handle, a@b, react@18.2.0, logo@2x.png, 3 @ 4.50",
        "git clone git@github.com:acme/widgets.git; scp a me@host.example.org:/tmp",
        "ssh -p 22 root@host.example.org; pip install git+ssh://git@gitlab.com/a/b",
        "http://u:p@host.example.com/a postgres://ada:secret@db.example.com:5432/a",
        "q@k.transpose(-2, -1), hidden@self.weight, a@b.to(x), x@layer.weight_hh",
        "scores = query@keys.data",
        "X@pca.components_ + x@layer.compute(y)",
        "scp a me@host.example.org:. && rsync -a b me@host.example.org:backup",
        "pip install git+https://example.org/a/b.git@release.candidate",
        r"import app\n@app.route and getty@tty1.service",
    ],
)
def test_private_addresses_versions_and_lookalikes_stay(text):
    assert kept(MARKED, text) == text


def test_each_kind_can_be_left_alone():
    assert kept(replace(MARKED, emails=False), "a@b.io 8.8.8.8") == "a@b.io <IP>"
    assert kept(replace(MARKED, ips=False), "a@b.io 8.8.8.8") == "<E> 8.8.8.8"


def test_both_sides_of_a_pair_are_masked():
    pair = as_pairs([("a@b.io?", "8.8.8.8!")])
    assert list(MARKED.apply(pair).segments) == [b"<E>?", b"<IP>!"]


PIECES = st.sampled_from([*"a@. :-8é中", "b.io", "8.8.8.8", "2606::1", "jo@"]) | st.characters(
    codec="utf-8"
)


@given(st.lists(st.lists(PIECES, min_size=1, max_size=30).map("".join), max_size=4))
def test_the_result_is_utf8_and_does_not_depend_on_the_other_documents(texts):
    assert outcomes([Pii()], texts) == [(None, kept(Pii(), text)) for text in texts]
