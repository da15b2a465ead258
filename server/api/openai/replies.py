"""Writes answers in OpenAI's shapes."""

import time
from abc import abstractmethod

from radixserve.server.api.openai.bodies import Body
from radixserve.server.api.transport import Json, Writer, new_id
from radixserve.server.text.completion import Completion, TokenLogprob


class ChoicesWriter(Writer):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Body, model: str) -> None:
        super().__init__(body.stream)
        self._n, self._options = body.n, body.stream_options
        self._head = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
            **({"usage": None} if self._options.include_usage else {}),
        }
        self._prompts: dict[int, Completion] = {}  # A prompt counts once for its n answers.
        self._completion_tokens = self._reasoning_tokens = 0

    @abstractmethod
    def _content(self, part: Completion) -> Json: ...

    @abstractmethod
    def _logprobs(self, entries: list[TokenLogprob]) -> Json: ...

    def whole(self, answers: list[Completion]) -> Json:
        return {**self._head, "choices": list(map(self._choice, answers)), "usage": self._totals()}

    def events(self, part: Completion) -> list[Json]:
        chunk: Json = {**self._head, "choices": [self._choice(part)]}
        if self._options.continuous_usage_stats:
            chunk["usage"] = self._totals()
        return [chunk]

    def closing(self) -> list[Json]:
        return [{**self._head, "choices": [], "usage": self._totals()}] if self._options.include_usage else []

    def _choice(self, part: Completion) -> Json:
        self._completion_tokens += len(part.token_ids)
        self._reasoning_tokens += part.reasoning_tokens
        if part.index % self._n == 0:
            self._prompts[part.index] = part
        logprobs = None if part.logprobs is None else self._logprobs(part.logprobs)
        return {
            "index": part.index,
            "logprobs": logprobs,
            "finish_reason": part.finish_reason,
            **self._content(part),
        }

    def _totals(self) -> Json:
        prompt_tokens = sum(part.prompt_tokens for part in self._prompts.values())
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {
                "cached_tokens": sum(part.cached_tokens for part in self._prompts.values())
            },
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }


class CompletionWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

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


class ChatWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Body, model: str) -> None:
        super().__init__(body, model)
        self._calls: dict[int, int] = {}  # so far, for each choice that has begun

    def events(self, part: Completion) -> list[Json]:
        if part.index in self._calls:
            return super().events(part)
        # A choice opens with its role alone: OpenAI's client counts twice what a later choice opens with.
        opening = Completion(
            index=part.index, prompt_tokens=part.prompt_tokens, cached_tokens=part.cached_tokens
        )
        opening.logprobs = None if part.logprobs is None else []
        return super().events(opening) + super().events(part)

    def _content(self, part: Completion) -> Json:
        index = part.index
        message: Json = {"content": ""} if index in self._calls else {"role": "assistant", "content": ""}
        self._calls.setdefault(index, 0)
        calls: list[Json] = []
        for kind, text in part.events:
            if kind == "text":
                message["content"] += text
            elif kind == "reasoning":
                message["reasoning_content"] = message.get("reasoning_content", "") + text
            elif kind == "call":
                function = {"name": text, "arguments": ""}
                place = {"index": self._calls[index]} if self.stream else {}
                calls.append({**place, "id": new_id("call_"), "type": "function", "function": function})
                self._calls[index] += 1
            elif calls:
                calls[-1]["function"]["arguments"] += text
            else:
                calls.append({"index": self._calls[index] - 1, "function": {"arguments": text}})
        if calls:
            message |= {"tool_calls": calls, "content": message["content"] or None}
        called = (
            {"finish_reason": "tool_calls"} if part.finish_reason == "stop" and self._calls[index] else {}
        )
        return {"delta" if self.stream else "message": message, **called}

    def _logprobs(self, entries: list[TokenLogprob]) -> Json:
        def plain(entry: TokenLogprob) -> Json:
            return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.utf8)}

        return {"content": [{**plain(e), "top_logprobs": [plain(other) for other in e.top]} for e in entries]}
