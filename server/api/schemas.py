"""The bodies of OpenAI's requests."""

from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from radixserve.errors import RequestError
from radixserve.server.text.params import MAX_CHOICES, MAX_LOGPROBS, SamplingParams

# Fields that would change the answer, with the values at which they do not. Others are ignored.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "best_of": (1,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "frequency_penalty": (0,),
    "functions": ([],),
    "include_stop_str_in_output": (False,),
    "logit_bias": ({},),
    "min_tokens": (0,),
    "no_stop_trim": (False,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    **dict.fromkeys(
        ["ebnf", "json_schema", "regex", "stop_regex", "structural_tag", "structured_outputs"], ()
    ),
    **dict.fromkeys(["guided_choice", "guided_grammar", "guided_json", "guided_regex"], ()),
}
# All prompts of a request, times n. The scheduler holds a copy for each answer.
MAX_REQUEST_TOKENS = 2**22


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    """What both routes take. A null is the same as leaving the field out."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float = 1
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    seed: int | None = None
    stop: str | list[str] = []
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=0)
    ignore_eos: bool = False
    n: int = 1
    cache_salt: str | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            return cls.model_validate_json(raw)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            if isinstance(cause := first.get("ctx", {}).get("error"), RequestError):
                raise cause from None
            # The names of a union's members are no part of the path to a field.
            path = [str(part) for part in first["loc"] if part != "str" and "[" not in str(part)]
            raise RequestError(
                f"{'.'.join(path) or 'The body'}: {first['msg']}.", path[0] if path else None
            ) from None

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value is not None}
        if given.get("logprobs") is False:  # which as a number would ask for them
            del given["logprobs"]
        for name, neutral in UNSUPPORTED.items():
            if name in given and given[name] not in neutral:
                raise RequestError(f"{name} is not supported. Leave it out.", name)
        return given

    def _params(self, default_max_tokens: int | None, logprobs: int | None, echo: bool) -> SamplingParams:
        limits = (self.max_completion_tokens, self.max_tokens, default_max_tokens)
        return SamplingParams(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            seed=self.seed,
            stop=self.stop,
            max_tokens=next((limit for limit in limits if limit is not None), None),
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
            echo=echo,
            n=self.n,
            cache_salt=self.cache_salt,
        )


class CompletionBody(Body):
    prompt: Any  # Intake says what is wrong with it better than a union of four types would.
    logprobs: int | None = None
    echo: bool = False

    def params(self) -> SamplingParams:
        many = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        if many and len(self.prompt) * self.n > MAX_CHOICES:
            raise RequestError(f"A request takes up to {MAX_CHOICES:,} prompts times n. Split it.", "prompt")
        return self._params(16, self.logprobs, self.echo)


class ChatBody(Body):
    messages: Any
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    echo: bool = False

    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self._params(None, self.top_logprobs if self.logprobs else None, self.echo)
