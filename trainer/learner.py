"""One step of training: forward, backward, one all-reduce of the gradients, and the update."""

import contextlib
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from prep.core.errors import ShardmillError, UsageError
from trainer.config import Options, Settings
from trainer.data import Tensors
from trainer.distributed import World
from trainer.hardware import Compute, Timestamp, choose_compute
from trainer.model.base import IGNORE, Model

log = logging.getLogger(__name__)


class CompilingFailed(ShardmillError):
    pass


@dataclass(frozen=True)
class StepResult:
    loss: float  # The mean over the global batch's targets, leaving out the ignored ones.
    targets: int
    lr: float
    grad_norm: float | None  # Before clipping. None when fp16 overflowed and skipped the update.


class PendingResult:
    """A step's figures, on their way from the device to the host."""

    def __init__(self, figures: Tensor, lr: float, scaled: bool) -> None:
        # A copy that began only when it was read would wait behind the next step's work.
        self._figures = figures.to("cpu", non_blocking=True)
        self._lr, self._scaled = lr, scaled
        self.ended = Timestamp(figures.device)

    def result(self) -> StepResult:
        self.ended.wait()
        loss, targets, grad_norm = self._figures.tolist()
        skipped = self._scaled and not math.isfinite(grad_norm)
        return StepResult(loss, round(targets), self._lr, None if skipped else grad_norm)


def learning_rate(settings: Settings, step: int) -> float:
    """Steps count from 1. `min_lr` is reached one step after the last, so no step has rate 0."""
    if step <= settings.warmup:
        return settings.lr * step / settings.warmup
    stable = settings.before_decay or settings.warmup
    done = max(0, step - 1 - stable) / (settings.steps - stable)
    cosine = (1 + math.cos(math.pi * done)) / 2
    share = {"constant": 1, "linear": 1 - done, "wsd": 1 - done, "cosine": cosine}
    return settings.min_lr + (settings.lr - settings.min_lr) * share[settings.schedule]


def micro_batches(
    batch: Tensors, rows: int, document_mask: bool
) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """The arguments of `Model.forward` (ids, targets, positions), `rows` rows at a time."""
    for start in range(0, len(batch["input_ids"]), rows):
        part = slice(start, start + rows)
        positions = batch["position_ids"][part].long() if document_mask else None
        yield batch["input_ids"][part].long(), batch["targets"][part].long(), positions


class Learner:
    """A model with its optimizers and, on several ranks, its DDP wrapper."""

    def __init__(self, model: Model, settings: Settings, compute: Compute, world: World) -> None:
        self.model = model.to(compute.device)
        self.settings, self.compute, self.world = settings, compute, world
        self.weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        self.optimizers = _optimizers(model, settings)
        self.scaler = torch.GradScaler(compute.device.type, enabled=compute.precision == "fp16")
        self.ddp = self._wrap_in_ddp() if world.size > 1 else None
        model.configure(compile=compute.compile, recompute=compute.recompute)

    def step(self, step: int, batch: Tensors) -> PendingResult:
        """Train on this rank's share of a batch. Only fp16's loss scaling waits for a GPU."""
        settings, compute, world = self.settings, self.compute, self.world
        self._seed(step)
        targets = world.all_reduce_sum((batch["targets"] != IGNORE).sum())
        # DDP averages over ranks, and we want the mean over targets.
        weight = world.size / targets.clamp(min=1)

        loss = torch.zeros((), device=compute.device)
        parts = list(micro_batches(batch, compute.micro_batch, settings.document_mask))
        for part in parts:
            with self._gradient_sync(part is parts[-1]):
                with compute.autocast():
                    summed = (self.ddp or self.model)(*part)
                torch.autograd.backward(self.scaler.scale(summed * weight))
            loss += summed.detach()

        lr = learning_rate(settings, step)
        norm = self._update(lr)
        mean = world.all_reduce_sum(loss) / targets.clamp(min=1)
        figures = torch.stack([mean, targets.float(), norm])
        return PendingResult(figures, lr, self.scaler.is_enabled())

    def compile_now(self) -> None:
        """Run a micro-batch of zeros forward and backward, which leaves no trace but the code."""
        if not self.compute.compile:
            return
        shape = self.compute.micro_batch, self.settings.seq_len
        ids, targets, positions = (
            torch.zeros(shape, dtype=torch.long, device=self.compute.device) for _ in range(3)
        )
        try:
            with self.compute.autocast():
                loss = self.model(ids, targets, positions if self.settings.document_mask else None)
            torch.autograd.grad(loss, list(self.weights.values()), allow_unused=True)
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = repr(getattr(error, "inner_exception", error))[:200]
            raise CompilingFailed(
                f"torch.compile failed: {cause}. It needs g++ and Python's headers (on Debian and "
                "Ubuntu, `apt install g++ python3-dev`)."
            ) from error

    def _update(self, lr: float) -> Tensor:
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
            for group in optimizer.param_groups:
                group["lr"] = lr
        norm: Tensor = nn.utils.get_total_norm(
            [weight.grad for weight in self.weights.values() if weight.grad is not None]
        )
        if self.settings.clip:
            nn.utils.clip_grads_with_norm_(self.weights.values(), self.settings.clip, norm)
        # The scaler skips only an optimizer whose own gradients overflowed. Clipping by an
        # infinite norm spoils the others' gradients too, so skip them all.
        if not self.scaler.is_enabled() or norm.isfinite():
            for optimizer in self.optimizers:
                self.scaler.step(optimizer)
        self.scaler.update()
        self.model.zero_grad()
        return norm

    def _seed(self, step: int) -> None:
        # Pretrained models have dropout. Seeding each step leaves no generator state to save.
        seed = hash((self.settings.seed, step, self.world.rank))
        torch.default_generator.manual_seed(seed)
        if self.compute.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _gradient_sync(self, enabled: bool) -> contextlib.AbstractContextManager[None]:
        return self.ddp.no_sync() if self.ddp and not enabled else contextlib.nullcontext()

    def _wrap_in_ddp(self) -> DistributedDataParallel:
        ids = torch.zeros((1, 2), dtype=torch.long, device=self.compute.device)
        self.model(ids, ids).backward()
        # Some pretrained models have parts that a text never reaches, such as a vision tower.
        has_unused = self.world.all_reduce_max(
            any(weight.grad is None for weight in self.weights.values())
        )
        self.model.zero_grad()
        ddp = DistributedDataParallel(
            self.model, find_unused_parameters=bool(has_unused), gradient_as_bucket_view=True
        )
        # DDP regroups the gradients after its first backward pass, which changes the order of
        # their sums. Run that pass now, so that a resumed run rounds like an unbroken one.
        ddp(ids, ids).backward()
        ddp.zero_grad()
        return ddp

    def state(self) -> dict[str, Tensor]:
        """The optimizers' state, keyed `WEIGHT/KEY`, and the fp16 loss scale."""
        names: dict[Tensor, str] = {weight: name for name, weight in self.weights.items()}
        state = {
            f"{names[weight]}/{key}": value
            for optimizer in self.optimizers
            for weight, values in optimizer.state.items()
            for key, value in values.items()
        }
        if scaler := self.scaler.state_dict():
            state["scaler"] = torch.tensor([scaler["scale"], scaler["_growth_tracker"]])
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        if "scaler" in state:
            scale, streak = state.pop("scaler").tolist()
            self.scaler.load_state_dict(
                self.scaler.state_dict() | {"scale": scale, "_growth_tracker": int(streak)}
            )
        saved: dict[Tensor, dict[str, Tensor]] = {}
        for path, value in state.items():
            name, _, key = path.rpartition("/")
            saved.setdefault(self.weights[name], {})[key] = value.clone()
        for optimizer in self.optimizers:
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            numbered = {n: saved[weight] for n, weight in enumerate(weights) if weight in saved}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": numbered})


def start_learner(
    model: Model, settings: Settings, options: Options, device: torch.device, world: World
) -> Learner:
    """A learner that suits the device. It trains uncompiled if compiling was only the default."""
    learner = Learner(
        model, settings, choose_compute(device, model, settings, options, world), world
    )
    try:
        world.run_on_all(learner.compile_now)
    except CompilingFailed as failure:
        if options.compile:
            raise UsageError(f"{failure} Or pass --no-compile.") from failure
        log.warning(f"{failure} This run goes on uncompiled, which is slower.")
        learner.compute = choose_compute(
            device, model, settings, replace(options, compile=False), world
        )
        model.configure(compile=False, recompute=learner.compute.recompute)
    return learner


def _optimizers(model: Model, settings: Settings) -> list[torch.optim.Optimizer]:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for_muon = set()
    if settings.optimizer == "muon":
        embeddings = {
            module.weight for module in model.modules() if isinstance(module, nn.Embedding)
        }
        for_muon = {
            w for w in weights if w.ndim == 2 and w not in embeddings and w is not model.head
        }
    groups: list[dict[str, Any]] = [
        {"params": [w for w in weights if w.ndim >= 2 and w not in for_muon]},
        {"params": [w for w in weights if w.ndim < 2], "weight_decay": 0.0},
    ]
    first, second = settings.betas
    adamw = torch.optim.AdamW(
        groups, settings.lr, (first, second), settings.eps, settings.weight_decay, fused=True
    )
    if not for_muon:
        return [adamw]
    # With updates scaled to the size of AdamW's, one learning rate serves both.
    muon = torch.optim.Muon(
        [w for w in weights if w in for_muon],
        settings.lr,
        settings.weight_decay,
        adjust_lr_fn="match_rms_adamw",
    )
    return [adamw, muon]
