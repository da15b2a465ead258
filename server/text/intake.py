"""Turns prompts into requests that the scheduler can run, or refuses them."""

import itertools
import secrets
from collections.abc import Sequence
from typing import Any

from radixserve.errors import RequestError
from radixserve.scheduler.messages import Generate, Ready
from radixserve.server.text.generation import Generation
from radixserve.server.text.params import SamplingParams
from radixserve.server.text.tokenizer import Message, Tokenizer

Prompt = str | Sequence[int]

# Below this, dividing logits by the temperature can overflow, and the result is greedy anyway.
MIN_TEMPERATURE = 1e-5
TOO_LONG = "context_length_exceeded"


class Intake:
    def __init__(self, tokenizer: Tokenizer, model: Ready) -> None:
        self._tokenizer, self._vocab = tokenizer, model.vocab
        self._eos_ids = [*model.eos_ids, *([] if tokenizer.eos_id is None else [tokenizer.eos_id])]
        self.context = min(model.context, model.pool_slots)
        self._holder, self._remedy = (
            ("the context", "--context-length")
            if model.context <= model.pool_slots
            else ("the pool", "--max-total-tokens or --mem-fraction-static")
        )
        self.ids = itertools.count()

    def completions(
        self, prompt: Prompt | Sequence[Prompt], params: SamplingParams, stream: bool
    ) -> list[Generation]:
        """For one prompt or many, each text or token ids."""
        if not isinstance(prompt, Sequence) or (not prompt and not isinstance(prompt, str)):
            raise RequestError(
                "prompt must be text, token ids, or a list of either, and not empty.", "prompt"
            )
        many = not isinstance(prompt, str) and isinstance(prompt[0], Sequence)
        return self._prepare(prompt if many else [prompt], params, stream, "prompt")

    def chats(
        self, conversations: Sequence[Sequence[Message]], params: SamplingParams, stream: bool
    ) -> list[Generation]:
        return self._prepare([self._tokenizer.render(c) for c in conversations], params, stream, "messages")

    def _prepare(
        self, prompts: Sequence[Any], params: SamplingParams, stream: bool, field: str
    ) -> list[Generation]:
        generations: list[Generation] = []
        for prompt in prompts:
            ids = self._token_ids(prompt, field)
            max_tokens = self._max_tokens(len(ids), params.max_tokens, field)
            echo = self._text(prompt, ids) if params.echo else None
            for choice in range(params.n):
                request = Generate(
                    id=next(self.ids),
                    prompt=ids,
                    max_tokens=max_tokens,
                    seed=secrets.randbits(64)
                    if params.seed is None
                    else (params.seed + (choice << 40)) % 2**64,
                    temperature=0
                    if params.temperature < MIN_TEMPERATURE or params.top_k == 1
                    else params.temperature,
                    top_k=params.top_k if 0 < params.top_k < self._vocab else 0,
                    top_p=params.top_p,
                    min_p=params.min_p,
                    stop_ids=[] if params.ignore_eos else self._eos_ids,
                    top_logprobs=params.logprobs,
                    score_prompt=params.echo and params.logprobs is not None,
                    namespace=params.cache_salt,
                    stream=stream or bool(params.stops),
                )
                generations.append(Generation(request, len(generations), params, self._tokenizer, echo))
        return generations

    def _token_ids(self, prompt: Any, field: str) -> list[int]:
        if isinstance(prompt, str):
            if len(prompt) > self.context * self._tokenizer.longest_token:  # not worth tokenizing
                raise self._too_long(f"The prompt has {len(prompt):,} characters", "Shorten it", field)
            # A chat template writes its own special tokens, so the tokenizer must not add them again.
            prompt = self._tokenizer.encode(prompt, add_special_tokens=field == "prompt")
        if not isinstance(prompt, Sequence):
            raise RequestError("Each prompt must be text or a list of token ids.", field)
        if not prompt:
            raise RequestError("The prompt is empty. It needs at least one token.", field)
        for token in prompt:
            if type(token) is not int or not 0 <= token < self._vocab:
                raise RequestError(
                    f"Token ids must be integers from 0 to {self._vocab - 1:,}, not {token!r:.40}.", field
                )
        return list(prompt)

    def _max_tokens(self, prompt: int, asked: int | None, field: str) -> int:
        room = self.context - prompt
        if room < (asked != 0):
            raise self._too_long(f"The prompt has {prompt:,} tokens", "Shorten it", field)
        if asked is not None and asked > room:
            problem = f"The prompt has {prompt:,} tokens and max_tokens asks for {asked:,} more"
            raise self._too_long(problem, "Shorten either", field)
        return room if asked is None else asked

    def _too_long(self, problem: str, advice: str, field: str) -> RequestError:
        limit = f"{self._holder} holds {self.context:,} tokens, the answer included"
        return RequestError(f"{problem}, but {limit}. {advice} or raise {self._remedy}.", field, TOO_LONG)

    def _text(self, prompt: Prompt, ids: list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        return b"".join(map(self._tokenizer.token_bytes, ids)).decode(errors="replace")
