"""Lazy prefill, as in LazyLLM (Fu et al., arXiv 2407.14057).

Deep layers compute only the prompt tokens that the newest token attends to.
"""

import math
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch.nn import functional

from relufy.engine.cache.kv_cache import KVCache
from relufy.engine.extras.lazy_schedule import Schedule
from relufy.engine.model_runner import ModelRunner, Runner
from relufy.engine.sequence import Chunk, Sequence
from relufy.formats.weights import normed
from relufy.kernels.batch import Batch
from relufy.kernels.reference import cached, rotated
from relufy.models.spec import soft_cap

FEWEST = 256  # Every stage keeps at least this many tokens, so a prompt up to this length is not pruned.
LATEST = 32  # This many tokens at the end of the prompt are always kept.
# Only a few heads in some layers retrieve facts, so a token's score is its maximum over this many layers.
SCORING_LAYERS = 4
NEIGHBORS = 8  # Tokens on each side that share a token's score, because it means little without its context.
# Decode steps select this share of the prefill's count. Their lower scores are noise, and would soon revive every
# token.
RETURNING = 0.25


class LazyRunner:
    """Runs each sequence with a long prompt separately, and passes the others to `plain` as one batch."""

    def __init__(self, plain: Runner, model: ModelRunner, schedule: Schedule) -> None:
        self._plain, self._model, self.schedule = plain, model, schedule
        self._prompts: WeakKeyDictionary[Sequence, _PrunedPrompt] = WeakKeyDictionary()

    def prepare(self, sequence: Sequence, known: int) -> None:
        self._plain.prepare(sequence, known)
        if sequence.prompt_length - known > FEWEST:
            sequence.pruned, sequence.exact, sequence.truncatable = True, 0, False

    def run(self, chunks: list[Chunk], cache: KVCache) -> torch.Tensor:
        if not (plain := [each for each in chunks if not each.sequence.pruned]):
            return torch.cat([self._run_pruned(each, cache) for each in chunks])
        parts = iter(self._plain.run(plain, cache).split([each.logit_count for each in plain]))
        return torch.cat([self._run_pruned(each, cache) if each.sequence.pruned else next(parts) for each in chunks])

    def share_computed(self, sequence: Sequence) -> float:
        """Return the share of the prompt's token-layers that have been computed so far."""
        return self._prompts[sequence].share_computed() if sequence in self._prompts else 1.0

    def _run_pruned(self, chunk: Chunk, cache: KVCache) -> torch.Tensor:
        sequence, positions, _ = chunk
        if not positions[0]:
            self._prompts[sequence] = _PrunedPrompt(self._model, self.schedule, sequence.prompt_length - 1)
        prompt, logits = self._prompts[sequence], [torch.empty(0, self._model.config.vocab, device=self._model.device)]
        prompt.prefill(Chunk(sequence, [each for each in positions if each < sequence.prompt_length - 1]), cache)
        for position in (each for each in positions if each >= sequence.prompt_length - 1):
            logits.append(prompt.step(Chunk(sequence, [position]), cache))
        return torch.cat(logits)


class _PrunedPrompt:
    """The state of a prompt without its last token. Each later token selects anew from these tokens.

    A pruned token's hidden state waits at the first stage that has not selected it. Once a token has been computed in a
    layer, its key and value stay cached for all later tokens.
    """

    def __init__(self, model: ModelRunner, schedule: Schedule, tokens: int) -> None:
        self._model, self._schedule, self._config = model, schedule, model.config
        self._waiting = torch.empty(tokens, model.config.hidden_size, device=model.device)  # The paper's aux cache.
        self._stages_passed = torch.zeros(tokens, dtype=torch.int64, device=model.device)

    def prefill(self, chunk: Chunk, cache: KVCache) -> None:
        """Run a chunk of the prompt through the first stage, which prunes nothing."""
        if chunk.positions:
            batch = self._batch(chunk, 0)
            self._waiting[batch.positions] = self._model.embed(batch)
            self._run_stage(chunk.sequence, 0, batch.positions, cache)

    def step(self, chunk: Chunk, cache: KVCache) -> torch.Tensor:
        """Run the newest token through all stages, and return its logits if they are requested."""
        model, (*stages, last) = self._model, self._schedule.stages
        x = model.embed(self._batch(chunk, 0))
        for index, stage in enumerate(stages):
            batch, passed = self._batch(chunk, index), (self._stages_passed > index).nonzero()[:, 0]
            scores = torch.zeros(len(self._waiting), device=model.device)
            # Prefer layers that attend to the whole sequence.
            scoring = sorted(stage, key=lambda layer: not 0 < self._config.window(layer) <= chunk.positions[0])
            for layer in stage:
                if layer in scoring[-SCORING_LAYERS:]:
                    scores[passed] = scores[passed].maximum(self._attention_scores(layer, x, batch, passed, cache))
                x = model.through_layers(x, batch, cache, range(layer, layer + 1))
            chosen = _choose(scores, passed, self._schedule.shares[index], chunk.decoded)
            self._run_stage(chunk.sequence, index + 1, chosen, cache)
        batch = self._batch(chunk, len(stages))
        return model.logits(
            model.through_layers(x, batch, cache, last)[: chunk.logit_count], batch.use_approximate_head
        )

    def share_computed(self) -> float:
        stages, layers = self._schedule.stages, self._config.layers
        done = sum(len(stage) * int((self._stages_passed > index).sum()) for index, stage in enumerate(stages))
        return (done + layers) / ((len(self._waiting) + 1) * layers)

    def _batch(self, chunk: Chunk, stage: int) -> Batch:
        later = max(0, chunk.positions[-1] + 1 - len(self._waiting))
        mask = functional.pad(self._stages_passed > stage, (0, later), value=True) if stage else None
        return replace(self._model.batch_of([chunk]).to(self._model.device), attention_mask=mask)

    def _attention_scores(
        self, layer: int, x: torch.Tensor, batch: Batch, positions: torch.Tensor, cache: KVCache
    ) -> torch.Tensor:
        """Return the newest token's attention weight for each position, as the maximum over heads."""
        config, weights, window = self._config, self._model.weights.layers[layer], self._config.window(layer)
        qkv = self._model.qkv(layer, x, batch)
        queries = normed(qkv.view(1, -1, config.head_size)[:, : config.heads], weights.query_norm)
        queries = rotated(queries, self._model.rotaries(batch.positions, batch.long_rope)[layer])
        keys, _ = cached(cache.pools[window].layers[layer], batch.block_tables[window][0], positions)
        scores = queries.view(config.kv_heads, -1, config.head_size) @ keys.float().mT
        scores = soft_cap(scores * config.score_scale, config.score_cap)
        if window:
            scores.masked_fill_(positions <= batch.positions - window, -torch.inf)
        return scores.softmax(2).nan_to_num_().amax((0, 1))  # The whole prompt may be outside the window.

    def _run_stage(self, sequence: Sequence, stage: int, chosen: torch.Tensor, cache: KVCache) -> None:
        """Run a stage for the selected tokens that are waiting at it."""
        behind = chosen[self._stages_passed[chosen] == stage]
        for positions in behind.split(self._model.backend.step_tokens) if len(behind) else ():
            self._stages_passed[positions] += 1
            batch, layers = self._batch(Chunk(sequence, positions.tolist()), stage), self._schedule.stages[stage]
            self._waiting[positions] = self._model.through_layers(self._waiting[positions], batch, cache, layers)


def _choose(scores: torch.Tensor, among: torch.Tensor, share: float, decoding: bool) -> torch.Tensor:
    count = math.ceil(max(FEWEST, share * len(scores)) * (RETURNING if decoding else 1))
    scores[0] = scores[-LATEST:] = 0 if decoding else torch.inf  # By decode time they are already computed.
    shared = functional.max_pool1d(scores[None], 2 * NEIGHBORS + 1, 1, NEIGHBORS)[0, among]
    return among[shared.argsort(descending=True, stable=True)[:count]].sort().values
