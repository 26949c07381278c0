"""The decode step as one CUDA graph. Launched from Python, its kernels would wait for the host."""

from collections.abc import Callable

import torch

from relufy.engine.decoder import Decoder
from relufy.formats.weights import Weights
from relufy.kernels import Backend
from relufy.kernels.cache import Cache


def capture(step: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """A function that does the work of `step` again, on the same memory. Triton's interpreter has no graphs."""
    if device.type != "cuda":
        return step
    with torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # compiling and autotuning cannot happen inside a capture
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
    return graph.replay


class GraphDecoder(Decoder):
    """A step's inputs and results stay at fixed addresses on the device."""

    def __init__(self, weights: Weights, cache: Cache, backend: Backend, first: Backend | None = None) -> None:
        super().__init__(weights, cache, backend, first)
        self._token, self._position, self._choice = (
            torch.zeros(1, dtype=torch.int64, device=self._device) for _ in range(3)
        )
        self._replay = capture(self._captured, self._device)

    def decode_greedily(self, token: int, position: int) -> int:
        if not position:  # A first token may go around the graph.
            return super().decode_greedily(token, position)
        logits = self.decode(token, position)
        return self._checked(int(self._choice), logits)

    def _step(self, token: int, position: int) -> torch.Tensor:
        self._token.fill_(token)
        self._position.fill_(position)
        self._replay()
        return self._logits

    def _captured(self) -> None:
        self._logits = self._decode(self._token, self._position)
        torch.argmax(self._logits[: self.weights.manifest.usable_ids], 0, keepdim=True, out=self._choice)
