"""One step of training: forward, backward, one all-reduce of the gradients, and the update."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainer.config import Settings
from trainer.model import IGNORE, Model
from trainer.world import World

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Batch = Mapping[str, Tensor]


@dataclass(frozen=True)
class Machine:
    """How this rank computes. None of it changes what is learned, beyond rounding."""

    device: torch.device
    precision: str
    micro_batch: int
    compile: bool = False
    recompute: bool = False

    def autocast(self) -> torch.autocast:
        enabled = self.precision != "fp32"
        return torch.autocast(self.device.type, _DTYPES[self.precision], enabled=enabled)


@dataclass(frozen=True)
class Outcome:
    loss: float  # The mean over the real targets of the global batch.
    targets: int
    lr: float
    grad_norm: float | None  # Before clipping. None when fp16 overflowed and skipped the update.


def learning_rate(settings: Settings, step: int) -> float:
    """Steps count from 1. The decay ends just after the last one, so that each of them learns."""
    if step <= settings.warmup:
        return settings.lr * step / settings.warmup
    done = (step - 1 - settings.warmup) / (settings.steps - settings.warmup)
    share = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.min_lr + (settings.lr - settings.min_lr) * share[settings.schedule]


def micro_batches(
    batch: Batch, rows: int, document_mask: bool
) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    for start in range(0, len(batch["input_ids"]), rows):
        part = slice(start, start + rows)
        positions = batch["position_ids"][part].long() if document_mask else None
        yield batch["input_ids"][part].long(), batch["targets"][part].long(), positions


class Learner:
    def __init__(self, model: Model, settings: Settings, machine: Machine, world: World) -> None:
        self.model = model.to(machine.device)
        self.settings, self.machine, self.world = settings, machine, world
        self.weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        self.optimizers = _optimizers(model, settings)
        self.scaler = torch.GradScaler(machine.device.type, enabled=machine.precision == "fp16")
        self.replica = self._replicate() if world.size > 1 else None
        model.speed_up(compile=machine.compile, recompute=machine.recompute)

    def step(self, step: int, batch: Batch) -> Outcome:
        """Nothing here waits for the GPU until the last backward pass has been queued."""
        settings, machine, world = self.settings, self.machine, self.world
        self._seed(step)
        targets = world.sum((batch["targets"] != IGNORE).sum())
        # DDP averages over ranks, and we want the mean over targets.
        weight = world.size / targets.clamp(min=1)

        loss = torch.zeros((), device=machine.device)
        parts = list(micro_batches(batch, machine.micro_batch, settings.document_mask))
        for part in parts:
            with self._reducing(part is parts[-1]):
                with machine.autocast():
                    summed = (self.replica or self.model)(*part)
                torch.autograd.backward(self.scaler.scale(summed * weight))
            loss += summed.detach()

        lr = learning_rate(settings, step)
        norm = self._update(lr)
        mean = world.sum(loss) / targets.clamp(min=1)
        mean_loss, count, grad_norm = torch.stack([mean, targets.float(), norm]).tolist()
        skipped = self.scaler.is_enabled() and not math.isfinite(grad_norm)
        return Outcome(mean_loss, round(count), lr, None if skipped else grad_norm)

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
        # The scaler judges each optimizer apart, but clipping spreads an overflow to them all.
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
        if self.machine.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _reducing(self, reduce: bool) -> contextlib.AbstractContextManager[None]:
        return self.replica.no_sync() if self.replica and not reduce else contextlib.nullcontext()

    def _replicate(self) -> DistributedDataParallel:
        ids = torch.zeros((1, 2), dtype=torch.long, device=self.machine.device)
        self.model(ids, ids).backward()
        # Some pretrained models have parts that a text never reaches, such as a vision tower.
        idle = self.world.most(any(weight.grad is None for weight in self.weights.values()))
        self.model.zero_grad()
        replica = DistributedDataParallel(
            self.model, find_unused_parameters=bool(idle), gradient_as_bucket_view=True
        )
        # DDP regroups the gradients after its first backward pass, which changes the order of
        # their sums. Spend that pass now, so that a resumed step rounds as it would have.
        replica(ids, ids).backward()
        replica.zero_grad()
        return replica

    def state(self) -> dict[str, Tensor]:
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


def _optimizers(model: Model, settings: Settings) -> list[torch.optim.Optimizer]:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    hidden = set()
    if settings.optimizer == "muon":
        tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        hidden = {w for w in weights if w.ndim == 2 and w not in tables and w is not model.head}
    groups: list[dict[str, Any]] = [
        {"params": [w for w in weights if w.ndim >= 2 and w not in hidden]},
        {"params": [w for w in weights if w.ndim < 2], "weight_decay": 0.0},
    ]
    first, second = settings.betas
    adamw = torch.optim.AdamW(
        groups, settings.lr, (first, second), settings.eps, settings.weight_decay, fused=True
    )
    if not hidden:
        return [adamw]
    # With updates scaled to the size of AdamW's, one learning rate serves both.
    muon = torch.optim.Muon(
        [w for w in weights if w in hidden],
        settings.lr,
        settings.weight_decay,
        adjust_lr_fn="match_rms_adamw",
    )
    return [adamw, muon]
