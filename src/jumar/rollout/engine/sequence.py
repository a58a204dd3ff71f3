from collections.abc import Callable
from typing import Literal

import numpy as np

from jumar.types import Completion, Request

Decode = Callable[[list[int]], str]


class Sequence:
    """A request being answered."""

    def __init__(self, request: Request, decode: Decode) -> None:
        self.request, self._decode = request, decode
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.finish: Literal["stop", "length"] | None = None
        # Its own generator, so that the other requests in the batch can't change its draws.
        self._random = np.random.default_rng(request.seed)
        # A token has at least one byte.
        self._stop_window = max((len(text.encode()) + 1 for text in request.stop_strings), default=0)

    def draw(self) -> float:
        """Uniform in (0, 1]."""
        return 1.0 - self._random.random()

    def append(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if token in self.request.stop_tokens or self._wrote_stop_string():
            self.finish = "stop"
        elif len(self.tokens) >= self.request.max_new_tokens:
            self.finish = "length"

    def completion(self) -> Completion:
        assert self.finish
        return Completion(np.array(self.tokens, np.int32), np.array(self.logprobs, np.float32), self.finish)

    def _wrote_stop_string(self) -> bool:
        tail = self._decode(self.tokens[-self._stop_window :]) if self._stop_window else ""
        return any(text in tail for text in self.request.stop_strings)
