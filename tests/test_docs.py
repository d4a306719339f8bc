"""The docs' links lead somewhere, and the tutorial's commands do what it says."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^) ]+)\)", BLOCK.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def save(block, folder):
    """A TOML block starts with a comment that names its file, and says where in it to put it."""
    comment, _, text = block.partition("\n")
    name, _, place = comment.removeprefix("# ").partition(", ")
    file = folder / name
    if place == "at the end":
        text = f"{file.read_text()}\n{text}"
    elif place:
        text = re.sub(rf"^{text.split()[0]} .*\n", text, file.read_text(), flags=re.M)
    file.write_text(text)


def follow_tutorial(folder):
    """Yields each command with its output."""
    (folder / "pipelines").symlink_to(ROOT / "pipelines")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"}  # Other tests share the cores.
    for kind, block in BLOCK.findall((ROOT / "docs/tutorial.md").read_text()):
        if kind == "toml":
            save(block, folder)
        for command in re.findall(r"^\$ (.*)", block, re.M):
            if command.startswith("cd "):
                folder /= command.removeprefix("cd ")
                continue
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            done = subprocess.run(command, shell=True, cwd=folder, env=env, **streams)
            assert done.returncode == 0, f"{command}\n{done.stdout}"
            yield command, done.stdout


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_the_tutorial_leads_from_pages_to_a_model_and_clean_text(tmp_path):
    printed = dict(follow_tutorial(tmp_path))
    work = tmp_path / "data/tutorial"
    assert "0 built" in printed["prep build pool.toml"], "adding a score reads no source"
    (comparison,) = (text for command, text in printed.items() if "trainer.compare" in command)
    assert re.search(r"best .* better", comparison)
    assert (work / "runs/mix/model/model.safetensors").exists()
    urls = pq.read_table(list(work.glob("exported/**/*.parquet")))["url"].to_pylist()
    sites = [url.split("/")[2] for url in urls]
    assert sites.count("docs.example") > 500
    assert not [site for site in sites if site.startswith(("deals", "gone"))]
