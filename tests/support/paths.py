from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def shared(name):
    """A file of third-party sample data, kept beside the checkout. Skips the test if absent."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"sample data {name} is not beside the checkout")
    return path
