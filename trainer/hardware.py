"""The device, and the precision, compilation and micro-batch size that suit it."""

import os
import shutil
import subprocess
import time
from dataclasses import dataclass
from typing import Any

import torch

from prep.core.errors import UsageError
from trainer.config import Options, Settings
from trainer.distributed import World
from trainer.model.base import Model
from trainer.model.masks import suits_flex

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Dense 16-bit TFLOP/s, from NVIDIA's data sheets. The first name that matches counts.
_PEAK_TFLOPS = {
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "A10G": 70,
    "A10": 125,
    "L40S": 362,
    "L4": 121,
    "RTX 4090": 165,
    "RTX 3090": 71,
    "V100": 125,
    "T4": 65,
}


@dataclass(frozen=True)
class Compute:
    """How this rank computes. None of it changes what is learned, beyond rounding."""

    device: torch.device
    precision: str
    micro_batch: int
    compile: bool = False
    recompute: bool = False  # Gradient checkpointing.

    def autocast(self) -> torch.autocast:
        enabled = self.precision != "fp32"
        return torch.autocast(self.device.type, _DTYPES[self.precision], enabled=enabled)


class Timestamp:
    """The moment at which `device` finishes the work that is queued now. A CPU has no queue."""

    def __init__(self, device: torch.device) -> None:
        self.host_time = time.perf_counter()
        self._event: Any = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
            self._event.record()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Timestamp") -> float:
        if self._event is None:
            return self.host_time - earlier.host_time
        self.wait()
        return float(earlier._event.elapsed_time(self._event)) / 1000


def select_device(kind: str | None = None) -> torch.device:
    """This rank's device, which becomes torch's current one. By default a GPU, if there is any."""
    if kind == "cpu":
        return torch.device("cpu")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpus and (installed := _installed_gpu()):
        raise _unusable(installed)
    if kind is None and not gpus:
        return torch.device("cpu")
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if gpus < ranks:
        raise UsageError(
            f"Each rank needs a GPU, and torch sees {gpus} for the {ranks} on this machine. "
            "Lower --nproc_per_node, or pass --device cpu."
        )
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        if "no kernel image" in str(error):  # This build of torch leaves out the GPU's generation.
            raise _unusable(device_name(device)) from error
        raise
    return device


def _installed_gpu() -> str | None:
    """The first GPU that NVIDIA's driver reports, unless the user has hidden them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    name, _, driver = answer.stdout.partition("\n")[0].rpartition(", ")
    return f"{name} with driver {driver}" if name and not answer.returncode else None


def _unusable(gpu: str) -> UsageError:
    built_for = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs only"
    return UsageError(
        f"This machine has a GPU ({gpu}) that torch {torch.__version__}, built for {built_for}, "
        "cannot use. CUDA 13 needs driver 580 or later, and a GPU from Turing on: for those, "
        "`pip install --force-reinstall torch`. For a driver from 525 on, or a V100, "
        "`pip install --force-reinstall 'torch<2.11'`. To train on the CPU, pass --device cpu."
    )


def peak_flops(gpu_name: str) -> float | None:
    words = f" {gpu_name.replace('-', ' ')} "
    if " MIG " in words or " Laptop " in words:
        return None
    return next((peak * 1e12 for name, peak in _PEAK_TFLOPS.items() if f" {name} " in words), None)


def flops_per_token(model: Model, seq_len: int) -> int:
    """Forward and backward, counted as in the PaLM paper: lookups are free, attention is full."""
    lookups = 0 if model.shape.tied else model.head.numel()
    multiplied = count_parameters(model) - lookups
    return 6 * multiplied + 12 * model.shape.layers * model.shape.width * seq_len


def count_parameters(model: Model) -> int:
    return sum(weight.numel() for weight in model.parameters())


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def gpu_memory(device: torch.device) -> int:
    """In bytes; 0 for a CPU."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def choose_compute(
    device: torch.device, model: Model, settings: Settings, options: Options, world: World
) -> Compute:
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    best = "bf16" if generation >= 8 else "fp16" if generation == 7 else "fp32"
    precision = options.precision or best
    compile = compiles_by_default(device, settings) if options.compile is None else options.compile
    if compile:
        # Otherwise Dynamo splits each graph at DDP's buckets, which breaks gradient checkpointing.
        torch._dynamo.config.optimize_ddp = False
    recompute = options.gradient_checkpointing
    skips_blocks = compile and precision == "bf16" and bool(settings.shape)
    skips_blocks = skips_blocks and suits_flex(model.shape.head_size, settings.seq_len)
    rows = -(-settings.global_batch // world.size)
    limit = options.micro_batch or rows_that_fit(
        gpu_memory(device),
        model,
        settings.seq_len,
        rows,
        recompute,
        dense_mask=settings.document_mask and not skips_blocks,
        ddp=world.size > 1,
    )
    # Evaluation deals its rows out by the micro-batch, so ranks with unlike GPUs must agree on it.
    micro_batch = -world.all_reduce_max(-min(limit, rows))
    return Compute(device, precision, micro_batch, compile, recompute)


def compiles_by_default(device: torch.device, settings: Settings) -> bool:
    """For our own model, on a GPU from Ampere on."""
    recent = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return recent and settings.shape is not None


def rows_that_fit(
    memory: int,
    model: Model,
    seq_len: int,
    rows: int,
    recompute: bool,
    *,
    dense_mask: bool = False,
    ddp: bool = False,
) -> int:
    """The largest divisor of `rows` that a cautious estimate of the activations allows."""
    shape = model.shape
    # Bytes of activations for each token. Each layer keeps its own copy of a dense mask.
    block = 40 * shape.width + 8 * shape.ffn + (4 * seq_len if dense_mask else 0)
    blocks = shape.layers * 4 * shape.width + block if recompute else shape.layers * block
    # Each weight has a gradient, two moments and a 16-bit copy: 18 bytes in all, and 4 more in
    # DDP's buckets. The loss holds another gradient of the head.
    weights = (22 if ddp else 18) * count_parameters(model) + 6 * model.head.numel()
    # A CPU gets 1 GiB, because small micro-batches run faster there.
    room = 0.8 * memory - weights if memory else 2**30

    def fits(tokens: int) -> bool:
        logits = 14 * model.logits_held(tokens, on_gpu=memory > 0)
        return tokens <= 2**16 and tokens * blocks + logits <= room

    return max(n for n in range(1, rows + 1) if rows % n == 0 and (n == 1 or fits(n * seq_len)))
