"""Writes answers in OpenAI's shapes."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any

from radixserve.server.api.schemas import Body
from radixserve.server.text.completion import Completion, TokenLogprob, join_parts

Json = dict[str, Any]


def error_json(message: str, status: int, param: str | None = None, code: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Writer(ABC):
    """Writes the reply to one request."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Body, model: str) -> None:
        self._body = body
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0

    @abstractmethod
    def _content(self, part: Completion) -> Json: ...

    @abstractmethod
    def _logprobs(self, entries: list[TokenLogprob]) -> Json: ...

    async def whole(self, arrivals: AsyncIterator[list[Completion]]) -> Json:
        answers = join_parts([part async for parts in arrivals for part in parts])
        choices = [self._choice(answer) for answer in answers]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._totals()}

    async def chunks(self, arrivals: AsyncIterator[list[Completion]]) -> AsyncIterator[list[Json]]:
        with_usage = self._body.stream_options.include_usage
        head = {**self._head, "object": self.chunk_object, **({"usage": None} if with_usage else {})}
        async for parts in arrivals:
            yield [{**head, "choices": [self._choice(part)]} for part in parts]
        if with_usage:
            yield [{**head, "choices": [], "usage": self._totals()}]

    def _choice(self, part: Completion) -> Json:
        self._completion_tokens += len(part.token_ids)
        if part.finish_reason and part.index % self._body.n == 0:  # A prompt counts once for its n answers.
            self._prompt_tokens += part.prompt_tokens
            self._cached_tokens += part.cached_tokens
        logprobs = None if part.logprobs is None else self._logprobs(part.logprobs)
        return {
            "index": part.index,
            **self._content(part),
            "logprobs": logprobs,
            "finish_reason": part.finish_reason,
        }

    def _totals(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


class CompletionWriter(Writer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _content(self, part: Completion) -> Json:
        return {"text": part.text}

    def _logprobs(self, entries: list[TokenLogprob]) -> Json:
        return {
            "tokens": [entry.token for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            # As OpenAI does, this has the chosen token too.
            "top_logprobs": [
                None if e.logprob is None else {other.token: other.logprob for other in (*e.top, e)}
                for e in entries
            ],
            "text_offset": [entry.offset for entry in entries],
        }


class ChatWriter(Writer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Body, model: str) -> None:
        super().__init__(body, model)
        self._begun: set[int] = set()

    def _content(self, part: Completion) -> Json:
        role = {} if part.index in self._begun else {"role": "assistant"}
        self._begun.add(part.index)
        return {"delta" if self._body.stream else "message": {**role, "content": part.text}}

    def _logprobs(self, entries: list[TokenLogprob]) -> Json:
        def plain(entry: TokenLogprob) -> Json:
            return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.utf8)}

        return {"content": [{**plain(e), "top_logprobs": [plain(other) for other in e.top]} for e in entries]}
