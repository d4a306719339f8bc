import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from trainer.config import PRESETS
from trainer.hardware import count_parameters, flops_per_token, peak_flops, rows_that_fit
from trainer.model import llama
from trainer.model.base import Model, Shape
from trainer.model.llama import Llama
from trainer.sample import generate

SHAPE = Shape(layers=2, width=32, heads=4, kv_heads=2, ffn=48, tied=False)
VOCAB = 50


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = Llama(SHAPE, VOCAB)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    return model


def llama_by_the_paper(weights, ids):
    """One position and one head at a time, with rotations as complex products."""

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"]

    def project(x, name):
        return x @ weights[f"{name}.weight"].T

    def rotated(vector, position):
        turned = (vector[:4] + 1j * vector[4:]) * np.exp(1j * position / 1e4 ** (np.arange(4) / 4))
        return np.concatenate([turned.real, turned.imag])

    x = weights["embed_tokens.weight"][ids]
    for layer in ("layers.0", "layers.1"):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (project(h, f"{layer}.self_attn.{n}_proj").reshape(len(x), -1, 8) for n in "qkv")
        mixed = np.zeros_like(q)
        for i, head in np.ndindex(len(x), 4):
            keys = np.array([rotated(k[j, head // 2], j) for j in range(i + 1)])
            scores = np.exp(keys @ rotated(q[i, head], i) / math.sqrt(8))
            mixed[i, head] = scores / scores.sum() @ v[: i + 1, head // 2]
        x = x + project(mixed.reshape(len(x), -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = project(h, f"{layer}.mlp.gate_proj"), project(h, f"{layer}.mlp.up_proj")
        x = x + project(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return project(norm(x, "norm"), "lm_head")


def test_logits_are_a_llamas(model):
    ids = torch.randint(VOCAB, (1, 12))
    weights = {name: w.double().numpy() for name, w in model.state_dict().items()}
    expected = llama_by_the_paper(weights, ids[0].numpy())
    np.testing.assert_allclose(model.logits(ids)[0].detach(), expected, atol=1e-4)


def test_masked_documents_read_as_if_each_were_alone(model):
    documents = [torch.randint(VOCAB, (1, size)) for size in (5, 1, 7)]
    positions = torch.tensor([[*range(5), 0, *range(7)]])
    alone = torch.cat([model.logits(document) for document in documents], 1)
    packed = torch.cat(documents, 1)
    torch.testing.assert_close(model.logits(packed, positions), alone, atol=1e-4, rtol=0)
    assert not torch.allclose(model.logits(packed), alone, atol=1e-2)


def test_joined_products_in_16_bits_give_each_weight_its_own_gradient(model):
    def gradients(in_16_bits):
        with torch.autocast("cpu", torch.bfloat16, enabled=in_16_bits):
            loss = model(ids, ids.roll(1))
        return torch.autograd.grad(loss, list(model.parameters()))

    ids = torch.randint(VOCAB, (2, 12))
    for ours, expected in zip(gradients(True), gradients(False), strict=True):
        assert (ours - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("positions", [None, torch.tensor([[0, 1, 2, 0, 1]])])
def test_shared_keys_give_what_copied_keys_do(model, monkeypatch, positions):
    """A GPU copies them where FlashAttention does not apply."""

    def gradients():
        return torch.autograd.grad(model(ids, ids.roll(1), positions), list(model.parameters()))

    ids = torch.randint(VOCAB, (1, 5))
    shared = gradients()
    monkeypatch.setattr(llama, "_kernel_shares_keys", lambda *_: False)
    torch.testing.assert_close(shared, gradients())


def test_cached_generation_matches_reading_the_whole_text_again(model):
    text = [3, 1, 4]
    tokens = generate(model, list(text), context=64, vocab_size=VOCAB, temperature=0, top_k=5)
    for _ in range(20):
        text.append(int(model.logits(torch.tensor([text]))[0, -1].argmax()))
        assert next(tokens) == text[-1]


def test_generation_never_reads_past_the_context(model):
    seen = []
    model.layers[0].register_forward_hook(
        lambda block, args, _: seen.append(args[-1][block.self_attn][0].shape[2])
    )
    tokens = generate(model, [1] * 20, context=8, vocab_size=VOCAB, temperature=1, top_k=5)
    for _ in range(30):
        next(tokens)
    assert max(seen) == 8


@pytest.mark.parametrize("tied", [True, False])
def test_a_shape_knows_its_number_of_parameters(tied):
    shape = replace(SHAPE, tied=tied)
    assert shape.parameters(VOCAB) == count_parameters(Llama(shape, VOCAB))


def test_presets_have_the_sizes_that_their_names_say():
    assert PRESETS["tiny"].shape.parameters(257) < 900_000
    for name, size in {"124m": 124e6, "150m": 150e6, "350m": 350e6, "1b": 1.05e9}.items():
        assert PRESETS[name].shape.parameters(50_257) == pytest.approx(size, rel=0.03)


@pytest.fixture(scope="module")
def gpt2_sized():
    with torch.device("meta"):
        return Llama(PRESETS["124m"].shape, 50_257)


def test_flops_agree_with_nanogpts_count(gpt2_sized):
    assert flops_per_token(gpt2_sized, 1024) == pytest.approx(875_062_886_400 / 1024, rel=0.01)


def test_the_micro_batch_follows_memory_and_divides_the_batch(gpt2_sized):
    def fit(memory, rows=256, recompute=False):
        return rows_that_fit(memory, gpt2_sized, 1024, rows, recompute)

    assert 1 == fit(1e9) < fit(16e9) < fit(80e9) <= 64
    assert fit(16e9, recompute=True) > fit(16e9)
    assert 60 % fit(80e9, rows=60) == 0


def test_dense_masks_and_ddps_buckets_leave_less_room(gpt2_sized):
    def fit(memory, seq_len, **more):
        return rows_that_fit(memory, gpt2_sized, seq_len, 840, False, **more)

    # Twelve 16-bit masks of 8,192 squared are 1.6 GB a row, and the buckets are 0.5 GB.
    assert fit(40e9, 8192, dense_mask=True) < fit(40e9, 8192)
    assert fit(8e9, 256, ddp=True) < fit(8e9, 256)


def test_only_a_model_that_holds_every_logit_is_charged_for_them(monkeypatch):
    with torch.device("meta"):
        model = Llama(PRESETS["small"].shape, 200_000)
    assert rows_that_fit(24e9, model, 1024, 64, False) == 64
    monkeypatch.setattr(Llama, "logits_held", Model.logits_held)  # As a pretrained model does.
    assert rows_that_fit(24e9, model, 1024, 64, False) == 4  # A row's logits take 2.9 GB.


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A10", 125),
        ("NVIDIA L4", 121),
        ("NVIDIA L40", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("cpu", None),
    ],
)
def test_a_gpu_is_not_taken_for_one_with_a_similar_name(name, tflops):
    assert peak_flops(name) == (tflops and tflops * 1e12)
