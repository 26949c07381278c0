"""LazyLLM (Fu et al., arXiv 2407.14057): deep layers compute only the prompt tokens that the newest one attends to."""

import math
from collections.abc import Sequence

import torch
from torch.nn import functional

from relufy.engine.decoder import PREFILL_TOKENS, Decoder
from relufy.engine.lazy_schedule import Schedule
from relufy.models.family import capped

FEWEST = 256  # tokens that pass every cut, so a prompt no longer than this is left whole
LATEST = 32  # the prompt's last tokens are among them
# Only some layers look for facts, and only in a few heads. So a token's score is its highest over this many layers.
SCORING_LAYERS = 4
NEIGHBOURS = 8  # on each side, which share a token's score: it means little without them
# Later steps choose this share of what the first does. Their weaker choices are noise, and would soon bring all back.
RETURNING = 0.25


class LazyDecoder(Decoder):
    """For one long prompt and its continuation. Its steps differ in size, so no CUDA graph holds them.

    Each step chooses afresh. A prompt token waits, with its hidden state, before the first stage that it has not been
    chosen for. Once it has passed a layer, its key and value stay there for all later tokens.
    """

    def __init__(self, plain: Decoder, schedule: Schedule) -> None:
        super().__init__(plain.weights, plain.cache, plain.backend, plain.first)
        self._schedule = schedule

    def prefill(self, ids: Sequence[int], kept: int = 0) -> torch.Tensor:
        """Nothing is kept, since the earlier text's waiting tokens are gone."""
        self.cache.clear()
        tokens = torch.tensor(ids[:-1], device=self._device)
        positions = torch.arange(len(tokens), device=self._device)
        self._waiting = self._embedded(tokens, positions)  # the paper's aux cache
        self._stages_passed = torch.zeros_like(positions)
        if self.first:
            self._through_layers(self.first, self._waiting[:1], positions[:1])
            self._stages_passed[0] = len(self._schedule.stages)
        logits = self._through_stages(ids[-1], len(tokens), decoding=False)
        self.cache.known.fill_(len(ids))
        return logits

    def reusable(self, tokens: int) -> int:
        return 0

    def share_computed(self) -> float:
        return self.cache.filled[:, : len(self._waiting) + 1].float().mean().item()

    def _step(self, token: int, position: int) -> torch.Tensor:
        return self._through_stages(token, position, decoding=True)

    def _through_stages(self, token: int, position: int, decoding: bool) -> torch.Tensor:
        tokens, positions = torch.tensor([[token], [position]], device=self._device)
        x, (*stages, last) = self._embedded(tokens, positions), self._schedule.stages
        self._catch_up(0, torch.arange(len(self._waiting), device=self._device))
        for index, stage in enumerate(stages):
            passed = (self._stages_passed > index).nonzero()[:, 0]
            scores = torch.zeros(len(self._waiting), device=self._device)
            # Layers that see the whole text are preferred.
            scoring = sorted(stage, key=lambda layer: not 0 < self._config.window(layer) <= position)[-SCORING_LAYERS:]
            for layer in stage:
                if layer in scoring:
                    scores[passed] = scores[passed].maximum(self._attention_paid(layer, x, positions, passed))
                x = self._through_layers(self.backend, x, positions, range(layer, layer + 1), decoding)
            self._catch_up(index + 1, self._choose(scores, passed, self._schedule.shares[index], decoding))
        return self._logits_of(self._through_layers(self.backend, x, positions, last, decoding))

    def _attention_paid(self, layer: int, x: torch.Tensor, position: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """By the head that pays each slot most. It takes one row of the attention matrix."""
        keys = self.cache.keys[layer].index_select(1, slots).float()
        queries = self.backend.queries(layer, x, position).reshape(len(keys), -1, keys.shape[2])
        scores = capped(queries @ keys.mT * self._config.score_scale, self._config.score_cap)
        if window := self._config.window(layer):
            scores.masked_fill_(slots <= position - window, -torch.inf)
        return scores.softmax(2).nan_to_num_().amax((0, 1))  # the window may have left the whole prompt behind

    def _choose(self, scores: torch.Tensor, among: torch.Tensor, share: float, decoding: bool) -> torch.Tensor:
        count = math.ceil(max(FEWEST, share * len(scores)) * (RETURNING if decoding else 1))
        scores[0] = scores[-LATEST:] = 0 if decoding else torch.inf  # later steps find them there already
        shared = functional.max_pool1d(scores[None], 2 * NEIGHBOURS + 1, 1, NEIGHBOURS)[0, among]
        return among[shared.argsort(descending=True, stable=True)[:count]].sort().values

    def _catch_up(self, stage: int, chosen: torch.Tensor) -> None:
        """Take those of the chosen tokens that wait before the stage through it."""
        behind = chosen[self._stages_passed[chosen] == stage]
        for positions in behind.split(PREFILL_TOKENS) if len(behind) else ():
            x = self._waiting[positions]
            self._waiting[positions] = self._through_layers(self.backend, x, positions, self._schedule.stages[stage])
        self._stages_passed[behind] += 1


def decoder_for(prompt_tokens: int, plain: Decoder, schedule: Schedule | None) -> Decoder:
    return LazyDecoder(plain, schedule) if schedule and prompt_tokens > FEWEST else plain
