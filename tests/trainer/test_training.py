import copy
import json
import math
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import prep
from tests.support.by_hand import write_dataset
from tests.support.paths import ROOT
from tests.support.training import (
    EOS,
    SCRIPT,
    SMALL,
    attempt,
    counting,
    losses,
    metrics,
    train,
    write_counting,
)
from trainer.config import Settings
from trainer.distributed import World
from trainer.hardware import Compute
from trainer.learner import Learner, learning_rate
from trainer.model.base import Shape
from trainer.model.llama import Llama
from trainer.run import checkpoint
from trainer.run.weights import find_weights, load_model
from trainer.validation import default_rows


def settings_with(**changes):
    basics = {"seq_len": 8, "steps": 10, "global_batch": 4, "lr": 0.01, "warmup": 2}
    return Settings(**basics | {"betas": [0.8, 0.9]} | changes)


def learner_with(precision="fp32", **changes):
    torch.manual_seed(0)
    model = Llama(Shape(1, 16, 2, 1, 24, tied=False), 30)
    compute = Compute(torch.device("cpu"), precision, micro_batch=3)
    return Learner(model, settings_with(**changes), compute, World())


def uneven_batch():
    targets = torch.randint(30, (4, 8))
    targets[0, 1:] = targets[3, 5:] = -100
    return {"input_ids": torch.randint(30, (4, 8)), "targets": targets}


def test_steps_match_a_textbook_loop():
    learner = learner_with(schedule="constant", warmup=0, eps=1e-4, weight_decay=0.3, clip=0.5)
    plain = copy.deepcopy(learner.model)
    groups = [
        {"params": [w for w in plain.parameters() if w.ndim == 2], "weight_decay": 0.3},
        {"params": [w for w in plain.parameters() if w.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.9), eps=1e-4)
    for step in range(1, 6):
        batch = uneven_batch()
        loss = F.cross_entropy(plain.logits(batch["input_ids"]).transpose(1, 2), batch["targets"])
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
        outcome = learner.step(step, batch).result()
        assert (outcome.loss, outcome.grad_norm) == pytest.approx((loss.item(), norm.item()), 1e-5)
        assert outcome.targets == 22 and norm > 0.5
    torch.testing.assert_close(learner.model.state_dict(), plain.state_dict())


def test_a_batch_with_nothing_to_learn_does_no_harm():
    learner, batch = learner_with(), uneven_batch()
    outcome = learner.step(1, batch | {"targets": torch.full((4, 8), -100)}).result()
    assert (outcome.loss, outcome.grad_norm) == (0, 0)
    assert math.isfinite(learner.step(2, batch).result().loss)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_an_fp16_overflow_skips_the_whole_update_and_lowers_the_scale(optimizer):
    learner = learner_with("fp16", optimizer=optimizer)
    before = copy.deepcopy(learner.model.state_dict())
    hook = learner.model.embed_tokens.weight.register_hook(lambda grad: grad * math.inf)
    assert learner.step(1, uneven_batch()).result().grad_norm is None
    torch.testing.assert_close(learner.model.state_dict(), before, rtol=0, atol=0)
    hook.remove()

    resumed = learner_with("fp16", optimizer=optimizer)
    resumed.restore(learner.state())
    assert resumed.scaler.get_scale() == 2**15
    assert resumed.step(2, uneven_batch()).result().grad_norm > 0


def test_muon_takes_the_matrices_inside_the_blocks():
    learner = learner_with(optimizer="muon")
    learner.step(1, uneven_batch())
    owners = {name.split("/")[0] for name in learner.state() if name.endswith("momentum_buffer")}
    assert len(owners) == 7 and all("_proj" in name for name in owners)


@pytest.mark.parametrize(
    ("schedule", "after"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.8, 0.6, 0.4]),
        ("cosine", [1, 0.2 + 0.8 * 0.853553, 0.6, 0.2 + 0.8 * 0.146447]),
    ],
)
def test_warm_up_then_the_schedule(schedule, after):
    settings = settings_with(steps=6, lr=1, min_lr=0.2, schedule=schedule)
    rates = [learning_rate(settings, step) for step in range(1, 7)]
    assert rates == pytest.approx([0.5, 1, *after], abs=1e-5)


def test_it_learns_and_records_every_step(reference):
    lines = metrics(reference)
    assert [line["step"] for line in lines] == list(range(1, 21))
    assert [line["step"] for line in lines if "val_loss" in line] == [5, 10, 15, 20]
    assert lines[0]["loss"] > 5 and lines[-1]["val_loss"] < lines[4]["val_loss"] - 1
    assert all(line["tokens_per_s"] > 0 and 0 <= line["data_wait"] < 1 for line in lines)
    assert (reference / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_tensorboard_holds_the_same_figures(reference):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(reference / "tensorboard")).Reload()
    for name in ("loss", "lr", "grad_norm", "tokens_per_s", "data_wait", "val_loss"):
        expected = {line["step"]: line[name] for line in metrics(reference) if name in line}
        assert {e.step: e.value for e in board.Scalars(name)} == pytest.approx(expected, rel=1e-6)


def test_validation_figures_match_a_count_by_hand(reference, shards):
    model = load_model(*find_weights(reference))
    nats, right = [], []
    for document in prep.open_dataset(shards)["val"]:
        ids = torch.tensor([*document[:-1][:31], EOS], dtype=torch.long)
        chances = model.logits(ids[None, :-1])[0].log_softmax(-1)
        nats += (-chances[range(len(ids) - 1), ids[1:]]).tolist()
        right += (chances.argmax(-1) == ids[1:]).tolist()
    last = metrics(reference)[-1]
    assert last["val_targets"] == len(nats)
    assert last["val_loss"] == pytest.approx(np.mean(nats), rel=1e-5)
    assert last["val_perplexity"] == pytest.approx(np.exp(np.mean(nats)), rel=1e-5)
    assert last["val_accuracy"] == pytest.approx(np.mean(right))


@pytest.mark.parametrize(
    ("trained", "seq_len", "rows"),
    [(10, 64, 32), (2400, 64, 600), (1000, 1024, 128), (256_000, 1024, 5120), (400, 8192, 32)],
)
def test_a_long_run_evaluates_a_smaller_share_of_rows(trained, seq_len, rows):
    assert default_rows(trained, seq_len) == rows


@pytest.mark.slow
def test_bits_per_byte_count_the_bytes_of_the_text(tmp_path):
    shards = write_counting(tmp_path / "data")
    for path in (shards / "manifest.json", *shards.glob("versions/*")):
        manifest = json.loads(path.read_text())
        manifest["splits"]["val"]["text_bytes"] = 4 * manifest["splits"]["val"]["tokens"]
        path.write_text(json.dumps(manifest))
    train("--shards", shards, *SMALL, "--steps", 1, "--out", tmp_path / "run")
    (last,) = metrics(tmp_path / "run")
    assert last["val_bits_per_byte"] == pytest.approx(math.log2(last["val_perplexity"]) / 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "tolerance"),
    [
        ("--micro-batch 1", 1e-4),
        ("--micro-batch 4", 1e-4),
        ("--gradient-checkpointing", 0),
        ("--precision bf16", 0.03),
        ("--precision fp16", 0.01),
    ],
)
def test_how_it_computes_does_not_change_the_losses(flags, reference, tmp_path, more, tolerance):
    train(*flags, *more.split(), "--out", tmp_path)
    assert losses(tmp_path) == pytest.approx(losses(reference), abs=tolerance, rel=0)
    last, expected = metrics(tmp_path)[-1], metrics(reference)[-1]
    assert last["val_loss"] == pytest.approx(expected["val_loss"], abs=tolerance, rel=0)
    assert (losses(tmp_path) == losses(reference)) == (tolerance == 0)


def test_gradient_checkpointing_keeps_fewer_activations():
    def saved_bytes(recompute):
        model, ids, sizes = Llama(Shape(4, 32, 2, 2, 64, True), 9), torch.ones(4, 64).long(), []
        model.configure(compile=False, recompute=recompute)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), print):
            model(ids, ids)
        return sum(sizes)

    assert saved_bytes(recompute=True) < saved_bytes(recompute=False) / 5


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="--compile needs a compiler")
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.01), ("fp16", 0.01)]
)
def test_the_block_and_the_loss_compile_once_for_training_and_evaluation(
    flags, tmp_path, monkeypatch, precision, tolerance
):
    """With Inductor's code generation left out, which takes minutes on a CPU."""
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    backend, compile = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **more: compile(f, backend=backend, **more))
    hard = [*flags, "--pack", "best_fit", "--document-mask", "--gradient-checkpointing"]
    hard += ["--precision", precision]
    train(*hard, "--out", tmp_path / "compiled", "--compile")
    train(*hard, "--out", tmp_path / "eager")
    assert backend.frame_count == (3 if precision == "fp16" else 2)  # fp16 trains on another loss.
    for line, expected in zip(*map(metrics, tmp_path.iterdir()), strict=True):
        for name in {"loss", "val_loss"} & line.keys():
            assert line[name] == pytest.approx(expected[name], abs=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("pack", ["concat", "best_fit"])
def test_document_masks_reach_training_and_evaluation(flags, tmp_path, pack):
    # With a rate too small to move a weight, only the mask can tell the runs apart.
    for name in ("--document-mask", "--no-document-mask"):
        train(*flags, "--pack", pack, "--steps", 1, "--lr", 1e-30, name, "--out", tmp_path / name)
    (masked,), (plain,) = (metrics(folder) for folder in sorted(tmp_path.iterdir()))
    assert masked["targets"] == plain["targets"]
    assert masked["loss"] != plain["loss"] and masked["val_loss"] != plain["val_loss"]


@pytest.mark.slow
def test_pairs_learn_only_their_targets_whatever_the_recipe_ignores(tmp_path):
    pairs = [([7, 8, 9, EOS], [n % 20, 1, EOS]) for n in range(30)]
    pack = {"mode": "pairs", "seq_len": 32, "ignore": -1}
    shards = write_dataset(tmp_path / "data", [pairs], [pairs[:5]], pairs=True, pack=pack)
    train("--shards", shards, *SMALL, "--steps", 2, "--out", tmp_path / "run")
    last = metrics(tmp_path / "run")[-1]
    assert (last["targets"], last["val_targets"]) == (6 * 3, 5 * 3)


@pytest.mark.slow
def test_a_mix_is_trained_and_judged_by_its_weights(tmp_path):
    short = write_dataset(tmp_path / "short", [[[1, EOS]] * 9], [[[1, EOS]] * 9])
    long = write_dataset(tmp_path / "long", [[[2] * 10 + [EOS]] * 50], [[[2] * 10 + [EOS]]])
    still = [*SMALL, "--pack", "document", "--steps", 4, "--lr", 1e-30]
    for name, datasets in {"a": [short], "b": [long], "mix": [f"{short}=2", f"{long}=1"]}.items():
        train("--shards", *datasets, *still, "--out", tmp_path / name)
    a, b, mix = (metrics(tmp_path / name) for name in ("a", "b", "mix"))
    assert sum(line["targets"] for line in mix) == 16 * 1 + 8 * 10
    assert mix[-1]["val_loss"] == pytest.approx((2 * a[-1]["val_loss"] + b[-1]["val_loss"]) / 3)


@pytest.mark.slow
def test_ids_past_uint16_train(tmp_path):
    documents = [[70_000 - token for token in document] for document in counting(20, 0)]
    shards = write_dataset(tmp_path / "data", [documents], dtype="int32", vocab_size=70_001)
    train("--shards", shards, *SMALL, "--seq-len", 4, "--steps", 1, "--out", tmp_path / "run")
    assert losses(tmp_path / "run") == pytest.approx([math.log(70_001)], abs=1)


@pytest.mark.slow
def test_with_no_validation_split_it_says_so_and_trains(tmp_path):
    shards = write_counting(tmp_path / "data", val=0)
    done = train("--shards", shards, *SMALL, "--steps", 2, "--out", tmp_path / "run")
    assert "no evaluation" in done.stderr
    assert ["val_loss" in line for line in metrics(tmp_path / "run")] == [False, False]


@pytest.mark.parametrize("bad", [6, 9, 10])  # After a checkpoint, before one, and at one.
def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_checkpoint(
    flags, tmp_path, monkeypatch, bad
):
    def poisoned(self, step, batch, plain=Learner.step):
        if step == bad:
            self.model.norm.weight.data[0] = math.nan
        return plain(self, step, batch)

    monkeypatch.setattr(Learner, "step", poisoned)
    done = attempt(*flags, "--out", tmp_path)
    assert done.returncode == 1
    assert f"loss is nan at step {bad}" in done.stderr and "step-00000005" in done.stderr
    assert checkpoint.saved_steps(tmp_path) == [5] and len(metrics(tmp_path)) == bad - 1


def test_a_step_is_read_after_the_next_is_queued_unless_it_is_saved(flags, tmp_path, monkeypatch):
    read_before = []

    def watched(self, step, batch, plain=Learner.step):
        read_before.append(len(metrics(tmp_path)))
        return plain(self, step, batch)

    monkeypatch.setattr(Learner, "step", watched)
    train(*flags, "--out", tmp_path, "--stop-at", 8)
    assert read_before == [0, 0, 1, 2, 3, 5, 5, 6] and len(metrics(tmp_path)) == 8


def test_a_run_that_really_diverges_saves_no_broken_weights(flags, tmp_path):
    done = attempt(*flags, "--lr", 1e30, "--checkpoint-every", 1, "--out", tmp_path)
    assert done.returncode == 1 and "so the run stops" in done.stderr
    model = load_model(*find_weights(tmp_path))
    assert all(weight.isfinite().all() for weight in model.parameters())


@pytest.mark.slow
def test_it_trains_from_a_bare_checkout_with_only_torch_numpy_and_safetensors(flags, tmp_path):
    for package in ("prep", "trainer"):
        shutil.copytree(ROOT / package, tmp_path / "checkout" / package)
    absent = "ray datasets pyarrow tokenizers sentencepiece gigatoken huggingface_hub transformers"
    absent += " tensorboard matplotlib msgspec tenacity xxhash isal google psutil tqdm PIL yaml"
    (tmp_path / "sitecustomize.py").write_text(
        "import atexit, sys\n"
        f"sys.modules.update(dict.fromkeys({absent.split()}))\n"
        "atexit.register(lambda: print(sys.modules['prep'].__file__))\n"
    )
    script = tmp_path / "checkout" / SCRIPT.relative_to(ROOT)
    done = subprocess.run(
        [sys.executable, script, *map(str, flags), "--out", tmp_path / "run"],
        env=os.environ | {"PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert str(tmp_path / "checkout" / "prep") in done.stdout
    assert "tensorboard is not installed" in done.stderr
    assert "matplotlib is not installed" in done.stderr
    assert (tmp_path / "run" / "model" / "model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")
@pytest.mark.parametrize(
    ("module", "chosen", "spins"),
    [("train", {}, 3000), ("sample", {"OMP_WAIT_POLICY": "passive"}, 0)],
)
def test_idle_threads_spin_briefly_unless_the_user_chose_otherwise(module, chosen, spins):
    env = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    done = subprocess.run(
        [sys.executable, "-c", f"import trainer.{module}"],
        env=env | chosen | {"OMP_DISPLAY_ENV": "verbose"},
        capture_output=True,
        text=True,
    )
    assert f"GOMP_SPINCOUNT = '{spins}'" in done.stderr
