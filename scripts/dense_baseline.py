"""The dense baseline of gpu_bench.py: a Llama's decode step in plain torch, under a CUDA graph.

It has every advantage that needs no kernel of its own: fused matrices, and a static cache no longer than the text.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from relufy.engine.graph import capture


class DenseLayer(NamedTuple):
    attention_norm: torch.Tensor
    qkv: torch.Tensor
    o: torch.Tensor
    mlp_norm: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor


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
    heads = functional.linear(normed, layer.qkv).view(3, -1, 1, cache.shape[-1])
    turned = heads[:2] * cos + heads[:2].roll(cache.shape[-1] // 2, -1) * sin
    cache[:, :, position] = torch.stack([turned[1], heads[2]])
    mixed = functional.scaled_dot_product_attention(turned[:1], cache[:1], cache[1:], attn_mask=mask)
    x = x + functional.linear(mixed.reshape(1, -1), layer.o)
    gate, up = functional.linear(functional.rms_norm(x, x.shape[1:], layer.mlp_norm, eps), layer.gate_up).chunk(2, -1)
    return x + functional.linear(functional.silu(gate) * up, layer.down)


class DenseDecoder:
    def __init__(self, model: Any, layers: list[DenseLayer], slots: int, compiled: bool) -> None:
        config, device = model.config, model.device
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
        self.logits = model.lm_head(model.model.norm(x))[0]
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
