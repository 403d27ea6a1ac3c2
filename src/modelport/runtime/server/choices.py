"""One choice of an OpenAI completion: its text and its tokens' log-probabilities, as they are generated."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from modelport.runtime.core.tensors import Array
from modelport.runtime.generation.continuous import Continuation
from modelport.runtime.generation.loop import Generation
from modelport.runtime.generation.scores import log_softmax
from modelport.runtime.tasks.kinds.context import TaskContext
from modelport.runtime.tasks.kinds.generate import Prompt, reply_to
from modelport.runtime.tasks.replies import Reply

LOGPROB_BYTES = 600  # Of each token and each of its alternatives, while an answer is written.
_IMPOSSIBLE = -9999.0  # JSON has no infinity.
_SPECIAL = b"\xff"  # What llguidance puts before a special token's name.


@dataclass(frozen=True)
class TokenLogprobs:
    """The token that was chosen, and then the likeliest, each with its log-probability."""

    ids: list[int]
    logprobs: list[float]


@dataclass(frozen=True)
class Delta:
    """What a step adds to a choice. The first has no `text`, and only the last a `finish_reason`."""

    choice: "Choice"
    text: str | None = None
    tokens: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: str | None = None


class Choice:
    """`top` is how many of the likeliest tokens are wanted, or None for no log-probabilities."""

    def __init__(
        self, index: int, context: TaskContext, prompt: Prompt, top: int | None, tell: Callable[[Delta], None]
    ) -> None:
        self.index, self.prompt, self.top = index, prompt, top
        self.new_tokens = self.cached_tokens = 0
        self._context, self._tell = context, tell
        self._vocabulary = None if top is None else context.vocabulary
        self._reply: Reply | None = None
        self._tokens: list[TokenLogprobs] = []
        self._offset = len(prompt.item) if isinstance(prompt.item, str) else 0

    def begin(self) -> Generation:
        self._reply = reply_to(self._context, self.prompt)
        if self.top is not None:
            self._reply.generation.watch = self._note
        self._tell(Delta(self))
        return self._reply.generation

    def _note(self, scores: Array, ruled: Array, chosen: Array) -> None:
        """By the model's own scores, before any temperature, penalty or schema."""
        if chosen[0] in self._context.generator.rules.stop:
            return
        logprobs = np.maximum(log_softmax(scores[0]), _IMPOSSIBLE)
        count = min(self.top or 0, len(logprobs))
        best = np.argpartition(logprobs, -count)[-count:] if count else chosen[:0]
        ids = [int(chosen[0]), *best[np.argsort(-logprobs[best], kind="stable")].tolist()]
        self._tokens.append(TokenLogprobs(ids, logprobs[ids].tolist()))

    def after_step(self, generation: Generation) -> bool:
        reply = self._reply
        assert reply is not None
        text = reply.take()
        self.new_tokens = reply.new_tokens
        if reply.is_over:
            self.cached_tokens = generation.cached_tokens if isinstance(generation, Continuation) else 0
            self._reply = generation.watch = None
        if text or reply.is_over:
            reason = ("length" if reply.is_cut else "stop") if reply.is_over else None
            tokens, self._tokens = self._tokens, []
            self._tell(Delta(self, text, tokens, reason))
        return reply.is_over

    def chat_logprobs(self, tokens: list[TokenLogprobs]) -> dict[str, Any]:
        content = []
        for each in tokens:
            chosen, *likeliest = map(self._described, each.ids, each.logprobs)
            content.append(chosen | {"top_logprobs": likeliest})
        return {"content": content, "refusal": None}

    def text_logprobs(self, tokens: list[TokenLogprobs]) -> dict[str, Any]:
        """The older form. Its likeliest tokens always include the chosen one."""
        found: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for each in tokens:
            texts = [self._bytes(token).decode(errors="backslashreplace") for token in each.ids]
            found["tokens"].append(texts[0])
            found["token_logprobs"].append(each.logprobs[0])
            found["top_logprobs"].append(dict(zip(texts, each.logprobs, strict=True)))
            found["text_offset"].append(self._offset)
            self._offset += sum(
                byte & 0xC0 != 0x80 for byte in self._bytes(each.ids[0])
            )  # Those that begin a character.
        return found

    def _described(self, token: int, logprob: float) -> dict[str, Any]:
        spelling = self._bytes(token)
        return {"token": spelling.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(spelling)}

    def _bytes(self, token: int) -> bytes:
        assert self._vocabulary is not None
        spelling = bytes(self._vocabulary.decode_bytes([token]))
        return spelling.removeprefix(_SPECIAL) or spelling
