"""A Llama. Its weights have the names that transformers gives them, so export converts nothing."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint

from prep.dataset.manifest import TokenizerInfo
from trainer.model.base import Model, Shape
from trainer.model.loss import ChunkedLoss, chunk_tokens
from trainer.model.masks import Mask, document_mask

ROPE_THETA = 10_000.0
NORM_EPS = 1e-5

Cache = dict[nn.Module, tuple[Tensor, Tensor]]  # Each attention layer's keys and values so far.


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda:
            return super().forward(x)
        # torch has no fused kernel for CPUs, and this makes fewer passes than its fallback.
        length: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        return x * (length.square() / x.shape[-1] + NORM_EPS).rsqrt() * self.weight


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size = shape.head_size
        kv_width = shape.kv_heads * shape.head_size
        self.q_proj = nn.Linear(shape.width, shape.width, bias=False)
        self.k_proj = nn.Linear(shape.width, kv_width, bias=False)
        self.v_proj = nn.Linear(shape.width, kv_width, bias=False)
        self.o_proj = nn.Linear(shape.width, shape.width, bias=False)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, mask: Mask | None, cache: Cache | None
    ) -> Tensor:
        q, k, v = (  # (rows, seq_len, heads, head_size)
            torch.unflatten(projected, -1, (-1, self.head_size))
            for projected in _project(x, self.q_proj, self.k_proj, self.v_proj)
        )
        q, k, v = (t.transpose(1, 2) for t in (_rotate(q, cos, sin), _rotate(k, cos, sin), v))
        causal = mask is None
        if cache is not None:
            if self in cache:
                causal = False  # The one new token sees all the earlier ones.
                k, v = torch.cat([cache[self][0], k], 2), torch.cat([cache[self][1], v], 2)
            cache[self] = k, v
        mixed = _attend(q, k, v, mask, causal)
        return cast(Tensor, self.o_proj(mixed.transpose(1, 2).flatten(2)))


class SwiGLU(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.width, shape.ffn, bias=False)
        self.up_proj = nn.Linear(shape.width, shape.ffn, bias=False)
        self.down_proj = nn.Linear(shape.ffn, shape.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = _project(x, self.gate_proj, self.up_proj)
        return cast(Tensor, self.down_proj(F.silu(gate) * up))


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.width, NORM_EPS)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = RMSNorm(shape.width, NORM_EPS)
        self.mlp = SwiGLU(shape)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, mask: Mask | None, cache: Cache | None
    ) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), cos, sin, mask, cache)
        return cast(Tensor, x + self.mlp(self.post_attention_layernorm(x)))


class Llama(Model):
    def __init__(self, shape: Shape, vocab_size: int) -> None:
        super().__init__()
        self.shape, self.vocab_size = shape, vocab_size
        self.embed_tokens = nn.Embedding(vocab_size, shape.width)
        self.layers = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = RMSNorm(shape.width, NORM_EPS)
        self.lm_head = None if shape.tied else nn.Linear(shape.width, vocab_size, bias=False)
        self.configure(compile=False, recompute=False)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                # Small init (Nguyen and Salazar, 2019), and GPT-2's scaling of residual branches.
                branches = 2 * shape.layers if "o_proj" in name or "down_proj" in name else 1
                nn.init.normal_(weight, std=(0.4 / shape.width / branches) ** 0.5)

    @property
    def head(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    def forward(self, ids: Tensor, targets: Tensor, positions: Tensor | None = None) -> Tensor:
        return self._loss(self._hidden(ids, positions).flatten(0, 1), self.head, targets.flatten())

    def score(self, ids: Tensor, targets: Tensor, positions: Tensor | None = None) -> Tensor:
        x = self._hidden(ids, positions).flatten(0, 1)
        return self._loss.score(x, self.head, targets.flatten())

    def logits(self, ids: Tensor, positions: Tensor | None = None) -> Tensor:
        return F.linear(self._hidden(ids, positions), self.head)

    def next_token_logits(self, ids: Tensor, cache: Cache | None) -> tuple[Tensor, Cache]:
        cache = cache or {}
        return F.linear(self._hidden(ids, None, cache)[:, -1], self.head), cache

    def logits_held(self, tokens: int, on_gpu: bool) -> int:
        return min(tokens, chunk_tokens(self.vocab_size, on_gpu)) * self.vocab_size

    def grow_vocabulary(self, vocab_size: int) -> None:
        if (added := vocab_size - self.vocab_size) <= 0:
            return
        for layer in [self.embed_tokens, self.lm_head] if self.lm_head else [self.embed_tokens]:
            # At the mean of the others, a new token's logit is never the highest, so the model
            # predicts as it did. A little noise tells the new tokens apart.
            old = cast(Tensor, layer.weight).detach()
            new = old.mean(0) + 0.01 * old.std(0) * torch.randn(added, self.shape.width)
            layer.weight = nn.Parameter(torch.cat([old, new]))
        self.vocab_size = self.embed_tokens.num_embeddings = vocab_size
        if self.lm_head:
            self.lm_head.out_features = vocab_size

    def configure(self, *, compile: bool, recompute: bool) -> None:
        self.recompute, self._compiled = recompute, compile
        # All blocks share one small graph, and DDP can reduce gradients between two blocks.
        self._run_block: Callable[..., Tensor] = Block.__call__
        if compile:
            self._run_block = torch.compile(Block.forward, fullgraph=True, dynamic=False)
        self._loss = ChunkedLoss(compile)

    def _hidden(self, ids: Tensor, positions: Tensor | None, cache: Cache | None = None) -> Tensor:
        start = next(iter(cache.values()))[0].shape[2] if cache else 0
        # Rotary attention depends only on distance, so packed documents need no restart here.
        cos, sin = _rotary_angles(start, start + ids.shape[1], self.shape.head_size, ids.device)
        mask = None
        if positions is not None:
            mask = document_mask(positions, self.shape.head_size, self._compiled)
        x: Tensor = self.embed_tokens(ids)
        for block in self.layers:
            if self.recompute and self.training:
                x = checkpoint(self._run_block, block, x, cos, sin, mask, None, use_reentrant=False)
            elif self._compiled and not self.training:
                # With gradients off, torch would compile the block again. Detaching the output
                # frees what the block kept for a backward pass.
                with torch.enable_grad():
                    x = self._run_block(block, x.requires_grad_(), cos, sin, mask, None).detach()
            else:
                x = self._run_block(block, x, cos, sin, mask, cache)
        return cast(Tensor, self.norm(x))

    def save(
        self, folder: Path, weights: dict[str, Tensor], tokenizer: TokenizerInfo, seq_len: int
    ) -> None:
        weights = {
            name if name.startswith("lm_head") else f"model.{name}": weight
            for name, weight in weights.items()
        }
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "dtype": "float32",
            "vocab_size": self.vocab_size,
            "num_hidden_layers": self.shape.layers,
            "hidden_size": self.shape.width,
            "num_attention_heads": self.shape.heads,
            "num_key_value_heads": self.shape.kv_heads,
            "intermediate_size": self.shape.ffn,
            "tie_word_embeddings": self.shape.tied,
            "hidden_act": "silu",
            "max_position_embeddings": seq_len,
            "rms_norm_eps": NORM_EPS,
            "rope_theta": ROPE_THETA,
            "bos_token_id": tokenizer.bos_id,
            "eos_token_id": tokenizer.eos_id,
            "pad_token_id": tokenizer.pad_id,
        }
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    def load(self, folder: Path) -> None:
        weights = load_file(folder / "model.safetensors")
        self.load_state_dict({name.removeprefix("model."): w for name, w in weights.items()})


def _project(x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
    """Each layer's output. In 16 bits, where weights are copied anyway, one product gives all.

    The weights stay apart, so checkpoints keep their names and Muon treats each on its own.
    """
    if not torch.is_autocast_enabled(x.device.type):
        return [layer(x) for layer in layers]
    dtype = torch.get_autocast_dtype(x.device.type)
    joined = F.linear(x, torch.cat([layer.weight.to(dtype) for layer in layers]))
    return joined.split_with_sizes([layer.out_features for layer in layers], -1)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, causal: bool) -> Tensor:
    group = q.shape[1] // k.shape[1]
    if isinstance(mask, BlockMask):
        v = v.contiguous()  # torch 2.13's kernel for CPUs misreads a slice of the joined product.
        return flex_attention(q, k, v, block_mask=mask, enable_gqa=group > 1)
    if group > 1 and not _kernel_shares_keys(q, mask):
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    grouped = k.shape[1] < q.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)


def _kernel_shares_keys(q: Tensor, mask: Tensor | None) -> bool:
    """Whether a fused kernel takes fewer key heads than query heads.

    On CUDA that needs FlashAttention. Where it does not apply, `enable_gqa` would fall back on
    a kernel that holds every score, which costs far more than copying the keys and values.
    """
    return not q.is_cuda or (mask is None and q.dtype == torch.bfloat16 and q.shape[-1] <= 128)


def _rotary_angles(
    start: int, stop: int, head_size: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    rates = ROPE_THETA ** -(torch.arange(0, head_size, 2, device=device) / head_size)
    angles = torch.arange(start, stop, device=device)[:, None, None] * rates
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    swapped = torch.unflatten(x, -1, (2, -1)).flip(-2).flatten(-2)
    return torch.addcmul(x * cos, swapped, sin).type_as(x)
