"""`Echo`: the prompt as /v1/completions returns it before the reply, with its log-probabilities if they are wanted."""

from typing import NamedTuple

from relufy.engine.engine import Engine
from relufy.engine.sampling.batched import Logprobs
from relufy.engine.sequence import PromptLogprobs
from relufy.engine.text.detokenizer import Detokenizer


class TokenLogprobs(NamedTuple):
    token: int
    offset: int  # The index of the token's first character in the text.
    end: int  # The index just past its last character.
    logprobs: Logprobs | None  # Nothing predicts a prompt's first token.


class Echo:
    """The choices of one prompt share it. `scoring` must be queued beside their sequences."""

    def __init__(self, engine: Engine, prompt: str | list[int], ids: list[int], top_logprobs: int | None) -> None:
        self.text = prompt if isinstance(prompt, str) else engine.tokenizer.decode(ids)
        self.scoring: PromptLogprobs | None = None
        if top_logprobs is not None:
            self.scoring = PromptLogprobs(list(ids), engine.manifest.usable_ids, top_logprobs)
            self._offsets = self._find_offsets(Detokenizer(engine.tokenizer, []), ids)

    @property
    def ready(self) -> bool:
        return not self.scoring or bool(self.scoring.finish_reason)

    def tokens(self) -> list[TokenLogprobs]:
        if not (scoring := self.scoring):
            return []
        if scoring.error:
            raise scoring.error
        return list(map(TokenLogprobs, scoring.ids, self._offsets, self._offsets[1:], [None, *scoring.logprobs]))

    def _find_offsets(self, detokenizer: Detokenizer, ids: list[int]) -> list[int]:
        offsets = [0]
        for token in ids:
            if detokenizer.is_special(token):  # One that the tokenizer added is not in the text.
                spelling = detokenizer.spelling(token)
                length = len(spelling) * self.text.startswith(spelling, offsets[-1])
            else:
                length = len(detokenizer.push(token))
            offsets.append(min(offsets[-1] + length, len(self.text)))
        return offsets
