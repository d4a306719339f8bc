"""A function's result follows everything that it is given or reads, with nothing to declare."""

import json
import shutil
import sqlite3
import sys
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import prep
from tests.support.archives import tar
from tests.support.commands import build, run_prep, spawn_prep
from tests.support.corpus import texts_of, write_jsonl

HEAD = "import functools, os\nfrom pathlib import Path\nHERE = Path(__file__).parent\n"
KEEP = "\ndef keep(text, record):\n    return text + {}\n"
# The name is put together, so only seeing the file opened can find it.
NAME = "HERE / '.'.join(['end', 'txt'])"
READERS = {
    "as it loads": f"END = ({NAME}).read_text()" + KEEP.format("END"),
    "when called": KEEP.format(f"open({NAME}).read()"),
    "once": f"@functools.cache\ndef end(): return ({NAME}).read_text()" + KEEP.format("end()"),
    "in a thread": "from concurrent.futures import ThreadPoolExecutor as Pool\n"
    f"END = Pool(1).submit(({NAME}).read_text).result()" + KEEP.format("END"),
}


def recipe(folder, code, settings="", train="in.jsonl"):
    (folder / "mine.py").write_text(HEAD + code)
    if not (folder / train).exists():
        write_jsonl(folder / train, ["a", "b"])
    (folder / "recipe.toml").write_text(
        f'out = "out"\n[tokenizer]\nname = "bytes"\n[source]\ntrain = "{train}"\nval_fraction = 0\n'
        f'[clean]\nsteps = [{{ step = "function", function = "mine.py:keep"{settings} }}]'
    )
    return folder / "recipe.toml"


def follows(path, write, *flags, **options):
    for end in "!?":
        write(end)
        build(path, *flags, **options)
        assert texts_of(path.with_name("out")) == [f"a{end}", f"b{end}"]
        assert build(path, *flags, **options)["units"]["built"] == 0


@pytest.mark.parametrize("when", READERS)
def test_a_file_that_it_opens(tmp_path, when):
    follows(recipe(tmp_path, READERS[when]), (tmp_path / "end.txt").write_text)


@pytest.mark.slow
def test_a_file_that_it_opens_on_a_worker(tmp_path):
    path, write = recipe(tmp_path, READERS["once"]), (tmp_path / "end.txt").write_text
    follows(path, write, "--executor", "ray", run=spawn_prep, cwd="/")


def test_the_plain_key_watches_too(tmp_path):
    path = recipe(tmp_path, "import ending" + KEEP.format("ending.END"))
    flags = "--set", "clean.steps=[]", "--set", f"clean.function={tmp_path}/mine.py:keep"
    follows(path, lambda end: (tmp_path / "ending.py").write_text(f"END = {end!r}"), *flags)


@pytest.mark.parametrize(
    "code",
    [
        "from marks import END" + KEEP.format("END"),
        KEEP.format("__import__('marks').END"),
    ],
)
def test_a_package_that_it_imports_even_if_the_program_has_too(tmp_path, monkeypatch, code):
    (package := tmp_path / "lib/marks").mkdir(parents=True)
    (package / "__init__.py").write_text("from .ending import END")
    (package / "ending.py").write_text("END = 'as it was'")
    monkeypatch.syspath_prepend(package.parent)
    own = __import__("marks")
    try:
        follows(recipe(tmp_path, code), lambda e: (package / "ending.py").write_text(f"END={e!r}"))
        assert sys.modules["marks"] is own
    finally:
        del sys.modules["marks"], sys.modules["marks.ending"]


def test_a_file_that_a_compiled_library_opens(tmp_path):
    code = "import pyarrow.parquet as pq\nEND = pq.read_table(HERE / 'end.parquet')['e'][0].as_py()"
    path = recipe(tmp_path, code + KEEP.format("END"))
    follows(path, lambda end: pq.write_table(pa.table({"e": [end]}), tmp_path / "end.parquet"))


def test_a_database(tmp_path):
    def write(end):
        with closing(sqlite3.connect(tmp_path / "end.txt")) as db:
            db.executescript(f"drop table if exists t; create table t as select '{end}'")

    code = f"import sqlite3\n(END,) = sqlite3.connect({NAME}).execute('select * from t').fetchone()"
    follows(recipe(tmp_path, code + KEEP.format("END")), write)


@pytest.mark.parametrize(
    "end",
    [
        "('?' if (HERE / 'ends/new').exists() else '!')",
        "'!?'[len(os.listdir(HERE / 'ends'))]",
    ],
)
def test_a_file_that_appears(tmp_path, end):
    (tmp_path / "ends").mkdir()
    path = recipe(tmp_path, KEEP.format(end))
    follows(path, lambda end: end == "?" and (tmp_path / "ends/new").touch())


def test_a_copy_of_the_recipe_reads_its_own_files(tmp_path):
    (first := tmp_path / "first").mkdir()
    (first / "end.txt").write_text("!")
    build(recipe(first, READERS["once"]))
    second = shutil.copytree(first, tmp_path / "second")
    (second / "end.txt").write_text("?")
    build(second / "recipe.toml")
    assert texts_of(second / "out") == ["a?", "b?"]


def test_what_it_writes_and_what_libraries_read_are_no_input(tmp_path):
    code = """
import tempfile
def keep(text, record):
    import email.mime.text
    with open(HERE / "calls.log", "a") as log, tempfile.TemporaryDirectory() as scratch:
        log.write(text)
        Path(scratch, "copy").write_text(text)
        return Path(scratch, "copy").read_text()
"""
    path = recipe(tmp_path, code)
    assert [build(path)["units"]["built"] for _ in range(2)] == [1, 0]
    assert (tmp_path / "calls.log").read_text() == "ab"


def test_a_file_that_changes_during_the_build_stops_it(tmp_path):
    (tmp_path / "end.txt").write_text("!")
    code = KEEP.format(f"({NAME}).read_text() * (1 + os.system(f'echo >> {{HERE}}/end.txt'))")
    done = run_prep("build", recipe(tmp_path, code))
    assert (done.returncode, "end.txt changed during the build" in done.stderr) == (75, True)


def test_args_reach_it_and_count_as_its_code_does(tmp_path):
    code = "def keep(text, record, end, times=1): return text + end * times"
    follows(tmp_path / "recipe.toml", lambda e: recipe(tmp_path, code, f', args = {{end = "{e}"}}'))
    done = run_prep("build", recipe(tmp_path, code, ', args = { end = "!", time = 2 }'))
    assert (done.returncode, "argument 'time'" in done.stderr) == (2, True)
    step = {"step": "function", "function": f"{tmp_path}/mine.py:keep", "args": {"end": object()}}
    with pytest.raises(prep.UsageError, match="args takes text"):
        prep.build(tmp_path / "recipe.toml", set={"clean.steps": [step]})


def test_a_record_that_is_a_file_has_its_path(tmp_path):
    (tmp_path / "code/src").mkdir(parents=True)
    (tmp_path / "code/src/a.py").write_text("pass")
    path = recipe(tmp_path, "def keep(text, record): return record['path']", train="code")
    build(path)
    assert texts_of(tmp_path / "out") == ["src/a.py"]
    (tmp_path / "code/src/a.py").rename(tmp_path / "code/src/b.py")
    build(path)
    assert texts_of(tmp_path / "out") == ["src/b.py"]


def test_so_does_a_member_and_a_rename_costs_nothing_if_the_path_is_not_used(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/a.tar").write_bytes(tar({"x.py": b"pass"}))
    build(recipe(tmp_path, "def keep(text, r): return __import__('json').dumps(r)", train="code"))
    assert json.loads(*texts_of(tmp_path / "out")) == {"text": "pass", "path": "a.tar/x.py"}
    path = recipe(tmp_path, "def keep(text, r): return r['text'] + r.get('u', '')", train="code")
    build(path, "--allow-shrink")
    (tmp_path / "code/a.tar").rename(tmp_path / "code/b.tar")
    assert build(path)["units"]["built"] == 0


@pytest.mark.parametrize(
    "place",
    ["HERE / 'lists' / 'end.pq'", "f'{HERE}/lists/end.pq'", "HERE.parent / 'up' / 'end.pq'"],
)
def test_a_path_in_parts_that_a_compiled_library_opens(tmp_path, place):
    table = tmp_path / ("up" if "up" in place else "code/lists") / "end.pq"
    for folder in tmp_path / "code", table.parent:
        folder.mkdir()
    code = f"import pyarrow.parquet as pq\nEND = pq.read_table({place})['end'][0].as_py()"
    path = recipe(tmp_path / "code", code + KEEP.format("END"))
    follows(path, lambda end: pq.write_table(pa.table({"end": [end]}), table))


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_database_that_is_opened_by_uri_while_its_writer_is_connected(tmp_path, journal):
    code = (
        "import sqlite3\ndb = sqlite3.connect(f'file:{HERE}/ends.db?mode=ro', uri=True)\n"
        "(END,) = db.execute('select max(e) from ends').fetchone()\ndb.close()"
    )
    path = recipe(tmp_path, code + KEEP.format("END"))
    with closing(sqlite3.connect(tmp_path / "ends.db", isolation_level=None)) as db:
        db.executescript(f"pragma journal_mode = {journal}; create table ends(e)")
        follows(path, lambda end: db.execute("insert into ends values (?)", [end]))


def test_a_file_that_is_opened_from_another_current_folder(tmp_path):
    code = "import contextlib\nwith contextlib.chdir(HERE): END = Path('end' + '.txt').read_text()"
    follows(recipe(tmp_path, code + KEEP.format("END")), (tmp_path / "end.txt").write_text)


def test_removing_a_copy_of_a_file_leaves_the_file_watched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = (
        "import shutil, tempfile\nwith tempfile.TemporaryDirectory() as folder:\n"
        f"    END = Path(shutil.copy({NAME}, folder)).read_text()"
    )
    follows(recipe(tmp_path, code + KEEP.format("END")), (tmp_path / "end.txt").write_text)
