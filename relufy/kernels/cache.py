"""The static KV cache, and the rotary table that goes with its slots."""

import torch

from relufy.formats.manifest import Manifest

# Heads that a predictor skips have no keys or values for that token until they are next chosen. The inputs of this many
# tokens are kept to make them from, so heads that have gone without for one fewer are chosen in any case.
RECENT = 16


class Cache:
    """A token's slot is its position. Each layer records which of its slots are filled, and attends to those alone."""

    def __init__(self, manifest: Manifest, slots: int, dtype: torch.dtype, device: torch.device) -> None:
        config = manifest.config
        self.slots = slots
        # Left unwritten, so that on the CPU only the slots in use take memory.
        self.keys = torch.empty(config.layers, config.kv_heads, slots, config.head_size, dtype=dtype, device=device)
        self.values = torch.empty_like(self.keys)
        self.filled = torch.zeros(config.layers, slots, dtype=torch.bool, device=device)
        self.recent = torch.empty(config.layers, RECENT, config.hidden_size, device=device)  # by position, in a ring
        self.known = torch.zeros(
            config.layers, config.kv_heads, dtype=torch.int64, device=device
        )  # up to which position

        def table(frequencies: list[float], scale: float) -> tuple[torch.Tensor, torch.Tensor]:
            angles = torch.arange(slots, device=device)[:, None] * torch.tensor(frequencies, device=device)
            return angles.cos() * scale, angles.sin() * scale

        whole = windowed = table(manifest.rope_frequencies, manifest.rope_scale)
        if manifest.window_rope_frequencies:
            windowed = table(manifest.window_rope_frequencies, manifest.window_rope_scale)
        self.rotary = [windowed if config.window(layer) else whole for layer in range(config.layers)]  # cosines, sines

    def rotated(self, layer: int, heads: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Of [heads, tokens, head size]."""
        cos, sin = (table[positions] for table in self.rotary[layer])
        pairs = cos.shape[1]
        first, second, rest = heads.split([pairs, pairs, heads.shape[2] - 2 * pairs], dim=2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)

    def clear(self, kept: int = 0) -> None:
        self.filled[:, kept:] = False

    def save(self, tokens: int) -> list[torch.Tensor]:
        """Return a copy of all that the cache knows of its first `tokens`."""
        return [part.clone() for part in self._parts(tokens)]

    def restore(self, saved: list[torch.Tensor]) -> None:
        self.clear()
        for part, old in zip(self._parts(saved[0].shape[2]), saved, strict=True):
            part.copy_(old)

    def _parts(self, tokens: int) -> list[torch.Tensor]:
        return [self.keys[:, :, :tokens], self.values[:, :, :tokens], self.filled[:, :tokens], self.recent, self.known]
