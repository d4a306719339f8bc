"""`prep show`, `prep inspect` and its page say what is learned."""

import json
import re

import pytest

from tests.support.chats import build_chats, chat
from tests.support.commands import run_prep
from tests.support.served import serve

SHOWN = (
    "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n⟦雨<b><|im_end|>⟧\n"
    "<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\n⟦\\x1b<|im_end|>⟧\n"
)
TOKENS, LEARNED = 2 * (9 + 13) + 7, 7 + 2


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    done = build_chats(folder, [chat("Q", "雨<b>", "R", "\x1b")] * 2)
    assert done["splits"]["train"]["learned_tokens"] == 2 * LEARNED
    return folder / "data"


@pytest.mark.parametrize(("which", "copies"), [("--doc=1", 1), ("--row=0", 2)])
def test_show_marks_what_is_learned(data, which, copies):
    shown = run_prep("show", data, which).stdout
    assert shown.count(f"({TOKENS} tokens, {LEARNED} of them ⟦learned⟧)\n{SHOWN}") == copies


def test_show_gives_scripts_the_mask(data):
    shown = json.loads(run_prep("show", data, "--doc", 1, "--json").stdout)
    learned = [token for token, bit in zip(shown["ids"], shown["learned"], strict=True) if bit]
    assert learned == [*"雨<b>".encode(), 258, 0x1B, 258]
    answers = [shown["text"][start:stop] for start, stop in shown["learned_text"]]
    assert answers == ["雨<b><|im_end|>", "\x1b<|im_end|>"]


def test_inspect_gives_the_share_of_learned_tokens(data):
    assert re.search(r"learned\ntrain .* 17\.6%\n", run_prep("inspect", data).stdout)
    train = json.loads(run_prep("inspect", data, "--json").stdout)["splits"]["train"]
    assert (train["learned_tokens"], train["learned_rate"]) == (2 * LEARNED, LEARNED / TOKENS)


@pytest.mark.slow
def test_inspect_fetches_no_mask_from_a_store(data, hub):
    assert "17.6%" in run_prep("inspect", serve(hub, data)).stdout
    assert not any(request.path.endswith((".mask", ".bin")) for request in hub.requests)


def test_the_page_colours_only_what_is_learned(data, tmp_path):
    assert run_prep("inspect", data, "--html", tmp_path / "page.html").returncode == 0
    page = (tmp_path / "page.html").read_text()
    coloured = re.findall(r'<span title="(\d+)"(?! data-unlearned)', page)
    assert list(map(int, coloured)) == [*"雨<b>".encode(), 258, 0x1B, 258] * 2
    assert "<dd>17.6%</dd>" in page and "雨<b>" not in page
