"""The warm-up, stable, decay schedule, and `--extend`."""

import shutil
from pathlib import Path

import pytest

from tests.support.training import SMALL, attempt, metrics, on_ranks, train, weights, write_counting
from trainer.learner import Learner
from trainer.run import extend
from trainer.run.checkpoint import folder_for, saved_steps
from trainer.run.lock import write_lock
from trainer.run.record import read_run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mix")
    web, code = write_counting(folder / "web"), write_counting(folder / "code", seed=9)
    return ["--shards", f"{web}=3", f"{code}=1", *SMALL, "--warmup", 2, "--keep", 1]


@pytest.fixture(scope="module")
def wsd(mixed):
    return [*mixed, "--schedule", "wsd", "--stage", "80%:web=1,code=3"]


@pytest.fixture(scope="module")
def runs(wsd, tmp_path_factory):
    """Finished runs, by their steps. Tests must not change them."""
    folders = {steps: tmp_path_factory.mktemp("planned") for steps in (10, 20)}
    for steps, out in folders.items():
        train(*wsd, "--steps", steps, "--out", out)
    return folders


@pytest.fixture
def short(runs, tmp_path):
    return shutil.copytree(runs[10], tmp_path / "run")


def result(out):
    """The weights, the optimizer, and each step's metrics other than timings and evaluations."""
    lines = [
        {k: v for k, v in line.items() if not k.startswith(("val_", "tokens_per_s", "data_wait"))}
        for line in metrics(out)
    ]
    optimizer = folder_for(out, len(lines)) / "optimizer.safetensors"
    return weights(out), optimizer.read_bytes(), lines


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_rate_rises_holds_and_falls_and_the_last_stable_checkpoint_is_kept(mixed, tmp_path):
    flags = ["--schedule", "wsd", "--decay", 4, "--min-lr", 0.002, "--checkpoint-every", 4]
    train(*mixed, *flags, "--steps", 10, "--out", tmp_path)
    rates = [1000 * line["lr"] for line in metrics(tmp_path)]
    assert rates == pytest.approx([5, 10, 10, 10, 10, 10, 10, 8, 6, 4])
    assert saved_steps(tmp_path) == [6, 10]


@pytest.mark.parametrize("length", ["--steps 20", "--tokens 3840"])
def test_an_extended_run_equals_one_planned_so_and_keeps_the_earlier_one(runs, short, length):
    command = ["--out", short, "--device", "cpu", "--extend", *length.split()]
    assert "resuming after step 8" in train(*command).stderr
    assert result(short) == result(runs[20])
    assert result(short / "earlier/steps-10") == result(runs[10])
    assert "already finished its 20 steps" in train(*command).stdout


@pytest.mark.parametrize(
    ("flags", "stop"),
    [
        ("--schedule constant --stage 5:code=1", 10),
        ("--schedule constant", 7),
        ("--schedule wsd --decay 3 --stage 8:code=1 --optimizer muon", 10),
        ("--schedule wsd --decay 30% --stage 70%:code=1", 9),
        ("--schedule wsd --decay 30% --stage 70%:code=1", 4),
    ],
)
def test_a_run_can_be_extended_from_anywhere_and_again(mixed, tmp_path, flags, stop):
    command, out = [*mixed, *flags.split()], tmp_path / "run"
    train(*command, "--steps", 17, "--out", tmp_path / "planned")
    train(*command, "--steps", 10, "--out", out, "--stop-at", stop)
    train(*command, "--steps", 13, "--out", out, "--extend")
    train(*command, "--steps", 17, "--out", out, "--extend")
    assert result(out) == result(tmp_path / "planned")
    models = {path.parent.name for path in out.glob("earlier/*/model")}
    assert models == ({"steps-10", "steps-13"} if stop == 10 else {"steps-13"})


def test_a_run_on_two_ranks_is_extended_bit_for_bit(wsd, tmp_path):
    for out, more in ("planned", "20"), ("run", "10"), ("run", "20 --extend"):
        ranks = on_ranks(2, *wsd, "--out", tmp_path / out, "--steps", *more.split())
        assert [done.returncode for done in ranks] == [0, 0]
    assert result(tmp_path / "run") == result(tmp_path / "planned")


def test_an_extension_may_choose_its_decay_and_its_stages(mixed, short, tmp_path):
    ending = ["--steps", 16, "--decay", 5, "--stage", "12:code=1"]
    train(*mixed, "--schedule", "wsd", *ending, "--out", tmp_path / "planned")
    train("--out", short, "--device", "cpu", "--extend", *ending)
    assert result(short) == result(tmp_path / "planned")


def test_a_stage_that_has_begun_stays_where_it_began(mixed, tmp_path):
    command, out = [*mixed, "--schedule", "wsd"], tmp_path / "run"
    train(*command, "--stage", "6:code=1", "--steps", 20, "--out", tmp_path / "planned")
    command += ["--stage", "50%:code=1", "--out", out]
    train(*command, "--steps", 10)
    assert "began at step 6, and stays" in train(*command, "--steps", 20, "--extend").stderr
    assert result(out) == result(tmp_path / "planned")


def crash(*args):
    raise KeyboardInterrupt


def test_an_extension_holds_before_its_first_checkpoint(runs, short, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", crash)
        assert attempt("--out", short, "--extend", "--steps", 20).returncode == 130
    train("--out", short, "--device", "cpu")
    assert result(short) == result(runs[20])


@pytest.mark.parametrize("moved", ["step-00000010", "loss.png", "model", ".moving", None])
def test_a_crash_while_the_ending_is_set_aside_loses_nothing(runs, short, monkeypatch, moved):
    def rename(self, target, plain=Path.rename):
        return crash() if self.name == moved else plain(self, target)

    command = ["--out", short, "--device", "cpu", "--extend", "--steps", 20]
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename)
        patch.setattr(extend, "fsync_path", crash)
        assert attempt(*command).returncode == 130
    train(*command)
    assert result(short) == result(runs[20])
    (earlier,) = short.glob("earlier/*")
    assert result(earlier) == result(runs[10]) and (earlier / "loss.png").exists()


def test_after_such_a_crash_the_shorter_run_is_whole(runs, short, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(extend, "fsync_path", crash)
        assert attempt("--out", short, "--extend", "--steps", 20).returncode == 130
    assert "already finished its 10 steps" in train("--out", short).stdout
    assert result(short) == result(runs[10]) and not list(short.glob("earlier/*"))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--steps 20", "add --extend"),
        ("--extend", "new length"),
        ("--extend --steps 9", "more than the 10 steps"),
        ("--extend --steps 20 --lr 0.5", "its --lr is 0.01"),
        ("--extend --steps 20 --warmup 3", "its --warmup is 2"),
        ("--extend --steps 20 --decay 15", "from step 5 or before"),
        ("--extend --steps 20 --stage 8:web=1", "has taken 8"),
        ("--extend --steps 20 --stage 15:nothing=1", "no source named"),
    ],
)
def test_a_refused_extension_changes_nothing(short, flags, said):
    before = contents(short)
    done = attempt("--out", short, *flags.split())
    assert done.returncode == 2 and said in done.stderr
    assert contents(short) == before


def test_only_one_job_extends_a_finished_run(short):
    with write_lock(short, extending=True):
        assert attempt("--out", short, "--extend", "--steps", 20).returncode == 75


def test_a_linear_run_is_pointed_to_init_from(reference):
    done = attempt("--out", reference, "--extend", "--steps", 40)
    assert done.returncode == 2 and "--init-from" in done.stderr


def test_a_run_whose_data_is_gone_is_extended_on_other_data(tmp_path):
    data, out = write_counting(tmp_path / "data"), tmp_path / "run"
    train("--shards", data, *SMALL, "--schedule", "wsd", "--steps", 5, "--out", out)
    shutil.rmtree(data)
    write_counting(data, seed=50)
    command = ["--out", out, "--device", "cpu", "--extend", "--epochs", 0.4]
    assert "--switch-data" in attempt(*command).stderr and (out / "model").is_dir()
    train(*command, "--switch-data")
    assert [line["stage"] for line in metrics(out)[4:]] == [2] * 7


@pytest.mark.parametrize(("choice", "name"), [(-2, "code"), (-1, "web")])
def test_an_extension_from_before_a_switch_asks_which_data_to_read(tmp_path, choice, name):
    web, code = write_counting(tmp_path / "web"), write_counting(tmp_path / "code", seed=9)
    out = tmp_path / "run"
    command = ["--out", out, "--device", "cpu"]
    train("--shards", web, *SMALL, "--schedule", "wsd", "--steps", 10, *command, "--stop-at", 9)
    train(*command, "--shards", code, "--switch-data")

    before, refused = contents(out), attempt(*command, "--extend", "--steps", 20)
    assert refused.returncode == 2 and "step 8, which is before its --switch" in refused.stderr
    assert contents(out) == before
    train(*command, "--extend", "--steps", 20, *refused.stderr.splitlines()[choice].split())
    last = read_run(out / "run.json").stages[-1]
    assert (last.first_step, last.names) == (9 if name == "code" else 1, [name])


@pytest.mark.parametrize("change", ["--shards {code}", "--stage 7:code=1"])
def test_a_crash_before_the_next_checkpoint_does_not_undo_a_switch(
    mixed, tmp_path, monkeypatch, change
):
    switch = ["--switch-data", *change.format(code=mixed[2].removesuffix("=1")).split()]
    calm, crashed = (["--out", tmp_path / name, "--device", "cpu"] for name in ("calm", "crashed"))
    for run in calm, crashed:
        train(*mixed, "--steps", 10, *run, "--stop-at", 4)
    train(*calm, *switch)
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", crash)
        assert attempt(*crashed, *switch).returncode == 130
    train(*crashed)
    assert metrics(tmp_path / "crashed")[-1]["stage"] == 2
    assert result(tmp_path / "crashed") == result(tmp_path / "calm")


def test_the_first_command_of_an_extended_run_is_not_told_to_extend_it(wsd, short):
    train("--out", short, "--device", "cpu", "--extend", "--steps", 20, "--stop-at", 12)
    done = attempt(*wsd, "--steps", 10, "--out", short)
    assert done.returncode == 2 and f"give only --out {short}" in done.stderr
