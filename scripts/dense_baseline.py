"""The dense baselines of gpu_bench.py: a Llama's decode step in plain torch, in bf16 or 4 bits, under a CUDA graph.

It has every advantage that needs no kernel of its own: fused matrices, and a static cache no longer than the text.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from relufy.engine.graph import capture


class Int4(NamedTuple):
    """A matrix for torch's `_weight_int4pack_mm`. A weight is (code - 8) * scale + zero."""

    codes: torch.Tensor
    scales_and_zeros: torch.Tensor  # [groups, outputs, 2]
    group: int


class DenseLayer(NamedTuple):
    attention_norm: torch.Tensor
    qkv: Any  # Each matrix is a tensor or an Int4.
    o: Any
    mlp_norm: torch.Tensor
    gate_up: Any
    down: Any


def to_int4pack(weight: torch.Tensor) -> Int4:
    """Quantize by rounding, in groups of 128, which is smaller than relufy's int4. The kernel's result is checked."""
    group = 128 if weight.is_cuda else 32
    groups = weight.float().unflatten(1, (-1, group))
    scales = (groups.abs().amax(2, keepdim=True) / 7).to(weight.dtype)
    levels = (groups / scales).round().clamp(-8, 7)
    codes = (levels.flatten(1) + 8).to(torch.uint8)
    if weight.is_cuda:
        codes = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    else:
        codes = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 2)
    packed = Int4(codes, functional.pad(scales.transpose(0, 1), (0, 1)).contiguous(), group)
    x = torch.randn_like(weight[:1])
    expected = x.float() @ (levels * scales).flatten(1).T
    if not (linear(x, packed) - expected).norm() < 0.02 * expected.norm():
        raise RuntimeError("torch's int4 kernel does not read the weights as they were packed.")
    return packed


def linear(x: torch.Tensor, matrix: torch.Tensor | Int4) -> torch.Tensor:
    if isinstance(matrix, torch.Tensor):
        return functional.linear(x, matrix)
    multiply = torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu
    return multiply(x, matrix.codes, matrix.group, matrix.scales_and_zeros)


def fuse_layers(model: Any) -> list[DenseLayer]:
    """The model's projections become views of the fused matrices, so the weights are still held once."""

    def fuse(*projections: Any) -> torch.Tensor:
        fused = torch.cat([projection.weight.data for projection in projections])
        for projection, view in zip(projections, fused.chunk(len(projections)), strict=True):
            projection.weight.data = view
        return fused

    return [
        DenseLayer(
            block.input_layernorm.weight.data.clone(),
            fuse(block.self_attn.q_proj, block.self_attn.k_proj, block.self_attn.v_proj),
            block.self_attn.o_proj.weight.data,
            block.post_attention_layernorm.weight.data.clone(),
            fuse(block.mlp.gate_proj, block.mlp.up_proj),
            block.mlp.down_proj.weight.data,
        )
        for block in model.model.layers
    ]


def _block(
    x: torch.Tensor,
    layer: DenseLayer,
    cache: torch.Tensor,
    position: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    mask: torch.Tensor,
    eps: float,
) -> torch.Tensor:
    normed = functional.rms_norm(x, x.shape[1:], layer.attention_norm, eps)
    heads = linear(normed, layer.qkv).view(3, -1, 1, cache.shape[-1])
    turned = heads[:2] * cos + heads[:2].roll(cache.shape[-1] // 2, -1) * sin
    cache[:, :, position] = torch.stack([turned[1], heads[2]])
    mixed = functional.scaled_dot_product_attention(turned[:1], cache[:1], cache[1:], attn_mask=mask)
    x = x + linear(mixed.reshape(1, -1), layer.o)
    gate, up = linear(functional.rms_norm(x, x.shape[1:], layer.mlp_norm, eps), layer.gate_up).chunk(2, -1)
    return x + linear(functional.silu(gate) * up, layer.down)


class DenseDecoder:
    def __init__(self, model: Any, layers: list[DenseLayer], slots: int, compiled: bool, int4: bool) -> None:
        config, device, self._head = model.config, model.device, model.lm_head.weight.data
        if int4:
            layers = [
                DenseLayer._make(to_int4pack(part) if part.ndim == 2 else part for part in each) for each in layers
            ]
            self._head = to_int4pack(self._head)
        self.weight_bytes = sum(each.nbytes for each in tree_leaves((layers, self._head)) if torch.is_tensor(each))
        self._model, self._layers, self._slots = model, layers, torch.arange(slots, device=device)
        size = 2, config.num_attention_heads, slots, config.head_dim
        self._caches = [torch.zeros(size, dtype=model.dtype, device=device) for _ in layers]
        cos, sin = model.model.rotary_emb(self._caches[0], self._slots[None])
        sin[..., : config.head_dim // 2] *= -1
        self._cos, self._sin = cos[0], sin[0]
        self._token, self._position = (torch.zeros(1, dtype=torch.int64, device=device) for _ in range(2))
        self._block: Any = _block
        if compiled:
            # With this tuning, torch writes its own matmul kernels. One block's code serves every layer.
            how: Any = (
                {"options": {"coordinate_descent_tuning": True}} if device.type == "cuda" else {"backend": "eager"}
            )
            self._block = torch.compile(_block, fullgraph=True, dynamic=False, **how)
        with sdpa_kernel(SDPBackend.MATH) if compiled else nullcontext():  # The compiler can fuse this backend.
            self._replay = capture(self._step, device)

    @torch.no_grad()
    def _step(self) -> None:
        model, position = self._model, self._position
        x = model.model.embed_tokens(self._token)
        mask = torch.where(self._slots <= position, 0.0, -torch.inf).to(x.dtype).view(1, 1, 1, -1)
        shared = position, self._cos[position], self._sin[position], mask, model.config.rms_norm_eps
        for layer, cache in zip(self._layers, self._caches, strict=True):
            x = self._block(x, layer, cache, *shared)
        self.logits = linear(model.model.norm(x), self._head)[0]
        self._token.copy_(self.logits.argmax())
        self._position += 1

    def stream(self, prompt: list[int], count: int) -> Iterator[int]:
        self._position.zero_()
        for token in prompt[:-1]:
            self._token.fill_(token)
            self._replay()
        self._token.fill_(prompt[-1])
        for _ in range(count):
            self._replay()
            yield int(self._token)
