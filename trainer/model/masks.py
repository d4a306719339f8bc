"""Attention masks that keep the documents of a row apart. `positions` is 0 where one starts."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask

Mask = Tensor | BlockMask

_BLOCK = 128  # Tokens on each side of a block of scores.
_FLEX_HEAD_SIZES = (32, 64, 128)  # Those that torch has tuned its kernels for.


def document_mask(positions: Tensor, head_size: int, compiled: bool) -> Mask:
    """A block mask wherever flex attention has a fast kernel, and otherwise a dense one."""
    use_flex = (
        compiled and suits_flex(head_size, positions.shape[1]) and _runs_flex(positions.device)
    )
    return block_mask(positions) if use_flex else dense_mask(positions)


def suits_flex(head_size: int, seq_len: int) -> bool:
    return head_size in _FLEX_HEAD_SIZES and seq_len > _BLOCK


def _runs_flex(device: torch.device) -> bool:
    """On a CPU it has no backward pass. bf16 implies a GPU that is recent enough."""
    in_bf16 = torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") == torch.bfloat16
    return device.type == "cuda" and in_bf16


def dense_mask(positions: Tensor) -> Tensor:
    """(rows, 1, seq_len, seq_len): true where the key is in the query's document, and no later."""
    document = (positions == 0).cumsum(-1)
    return (document[:, None, :, None] == document[:, None, None, :]).tril()


def block_mask(positions: Tensor) -> BlockMask:
    """`dense_mask` as lists of the blocks that it allows in part, and of those allowed whole.

    torch's `create_block_mask` would find them by making the dense mask first.
    """
    seq_len = positions.shape[1]
    places = torch.arange(seq_len, dtype=torch.int32, device=positions.device)
    starts = (places * (positions == 0)).cummax(-1).values  # Of each token's document.
    starts = F.pad(starts, (0, -seq_len % _BLOCK), value=seq_len)  # Past its end, a row sees none.

    def allows(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (starts[row, query] <= key) & (key <= query)

    # The shape is (rows, 1, blocks of queries, blocks of keys). Along a row, `starts` never falls.
    firsts = places[::_BLOCK]
    earliest, latest = (starts[:, None, place::_BLOCK, None] for place in (0, _BLOCK - 1))
    some = (earliest < firsts + _BLOCK) & (firsts <= firsts[:, None])
    whole = (latest <= firsts) & (firsts < firsts[:, None])
    return BlockMask.from_kv_blocks(
        *_listed(some & ~whole),
        *_listed(whole),
        BLOCK_SIZE=_BLOCK,
        mask_mod=allows,
        seq_lengths=(seq_len, seq_len),
    )


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """How many blocks of keys are chosen, and the numbers of all with the chosen ones first."""
    numbers = chosen.int().argsort(dim=-1, descending=True, stable=True)
    return chosen.sum(-1, dtype=torch.int32), numbers.int().contiguous()
