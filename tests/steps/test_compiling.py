"""Where compiled kernels are kept, and when they are compiled anew."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import prep

pytestmark = pytest.mark.slow

# A kernel that is quick to compile, and calls a function of another module.
PROGRAM = """
import logging, sys
import numpy as np
from prep.steps.kernels.characters import count_byte
from prep.steps.kernels.compiling import Kernel
from prep.core.ragged import Texts

@Kernel
def count(values, offsets, found):
    found[0] = count_byte(values, 97)

logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(message).9s")
found = np.zeros(1, np.int64)
count(Texts.of([b"banana!"]), found)
count(Texts(np.array(list(b"banana!"), np.uint8), np.array([0, 7])), found)
print(found[0], len(count._dispatcher.signatures))
"""
COMPILED, LOADED = "Compiling\n3 1\n", "3 1\n"


@pytest.fixture
def run(tmp_path):
    """Runs the program on a copy of the package, with a home and a temporary folder of its own."""
    install = tmp_path / "install"
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(prep.__file__).parent, install / "prep", ignore=ignored)
    (install / "program.py").write_text(PROGRAM)
    (tmp_path / "tmp").mkdir()
    env = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    env |= {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "tmp")}
    command = [sys.executable, install / "program.py"]
    return lambda: subprocess.check_output(command, env=env, text=True)


def test_an_edit_of_a_helper_or_a_cut_cache_file_is_compiled_anew(run, tmp_path):
    assert (run(), run()) == (COMPILED, LOADED)

    (code,) = (tmp_path / "home").rglob("*.nbc")
    code.write_bytes(code.read_bytes()[:100])
    assert run() == COMPILED

    run()
    helper = tmp_path / "install/prep/steps/kernels/characters.py"
    helper.write_text(helper.read_text().replace("[position] == byte", "[position] != byte"))
    assert run() == "Compiling\n4 1\n"


def test_with_no_home_the_cache_is_a_private_temporary_folder(run, tmp_path):
    (tmp_path / "home").touch()  # Not even root can make a folder in a file.
    assert (run(), run()) == (COMPILED, LOADED)
    assert not list((tmp_path / "install").rglob("*.nb?"))

    (folder,) = (tmp_path / "tmp").iterdir()
    folder.chmod(0o777)
    assert run() == COMPILED


def test_only_the_first_build_imports_numba_before_its_workers_start(run, tmp_path):
    (tmp_path / "install/program.py").write_text(
        """if True:
        import sys
        from prep.steps.builtin import CompiledStep

        class Counting(CompiledStep):
            name = "counting"

            def apply(self, documents):
                import numba

        Counting().prepare()
        print("numba" in sys.modules)
        """
    )
    assert (run(), run()) == ("True\n", "False\n")
    (tmp_path / "install/prep/steps/kernels/word_rules.py").write_text("")
    assert run() == "True\n"
