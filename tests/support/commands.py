import io
import json
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

PREP = [str(Path(sys.executable).with_name("prep"))]


def run_prep(*args):
    """Run the `prep` command in this process, which is quick. Returns a CompletedProcess."""
    from prep.cli import main

    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        try:
            code = main([str(arg) for arg in args])
        except SystemExit as stop:
            code = stop.code
    return subprocess.CompletedProcess(args, code, out.getvalue(), err.getvalue())


def spawn_prep(*args, **options):
    """Run the `prep` command in a process of its own."""
    return subprocess.run([*PREP, *map(str, args)], capture_output=True, text=True, **options)


def build(*args, run=run_prep, **options):
    """Run `prep build --json`, which must succeed, and return what it printed."""
    done = run("build", *args, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
