import pytest
import torch

from tests.support.training import SMALL, train, write_counting


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """Sums round by the number of threads, and the ranks in these tests have one each."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    return write_counting(tmp_path_factory.mktemp("data") / "counting")


@pytest.fixture(scope="session")
def flags(shards):
    """One document a row, so that rows differ widely in their number of targets."""
    every = ["--eval-every", 5, "--eval-rows", 1000, "--checkpoint-every", 5]
    return ["--shards", shards, *SMALL, "--pack", "document", "--steps", 20, *every]


@pytest.fixture(scope="session")
def reference(flags, tmp_path_factory):
    """The folder of an undisturbed run on one rank. Tests must not change it."""
    out = tmp_path_factory.mktemp("runs") / "reference"
    train(*flags, "--out", out)
    return out
