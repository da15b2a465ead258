"""The request bodies of /v1/chat/completions and /v1/completions."""

from typing import Any, ClassVar, Literal

from pydantic import Field, StrictBool

from radixserve.errors import RequestError
from radixserve.server.api.bodies import (
    Cacheable,
    ChatFields,
    Fields,
    Function,
    Many,
    RequestFields,
    SamplingFields,
    sampling_settings,
)
from radixserve.server.text.chat import Chat, Tool, ToolMode
from radixserve.server.text.conversation import ROLES
from radixserve.server.text.params import MAX_CHOICES

# These schemas are only for /openapi.json. Intake validates the values, with clearer errors than a pydantic
# union would give.
_TEXT, _IDS = {"type": "string"}, {"type": "array", "items": {"type": "integer", "minimum": 0}}
PROMPT: dict[str, Any] = {"anyOf": [_TEXT, _IDS, {"type": "array", "items": {"anyOf": [_TEXT, _IDS]}}]}
MESSAGES: dict[str, Any] = {
    "type": "array",
    "items": {
        "type": "object",
        "required": ["role"],
        "properties": {
            "role": {"enum": list(ROLES)},
            "content": {"type": ["string", "array", "null"]},
            "tool_calls": {"type": "array", "items": {"type": "object"}},
            "tool_call_id": _TEXT,
        },
    },
}


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Fields):
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema = NamedSchema.model_validate({})

    def constraint(self) -> dict[str, Any] | None:
        """Return the JSON schema that the answer must fit, or None for plain text."""
        if self.type == "json_object":
            return self.schema_ or {"type": "object"}  # llama.cpp's clients put a schema here.
        if self.type == "json_schema" and self.json_schema.schema_ is None:
            raise RequestError("response_format.json_schema.schema is missing.", "response_format")
        return self.json_schema.schema_ if self.type == "json_schema" else None


class Body(SamplingFields, RequestFields):
    """The fields that chat completions and completions share."""

    UNSUPPORTED: ClassVar = SamplingFields.UNSUPPORTED | {
        "best_of": (1,),
        "functions": ([],),
        "modalities": (["text"],),
        "suffix": ("",),
        "use_beam_search": (False,),
        **dict.fromkeys(["audio", "web_search_options", "structured_outputs", "truncate_prompt_tokens"], ()),
        **dict.fromkeys(["guided_choice", "guided_grammar", "guided_json", "guided_regex"], ()),
        **dict.fromkeys(["allowed_token_ids", "bad_words"], ([],)),
        "prompt_logprobs": (),
    }

    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=0)
    min_tokens: int | None = None
    include_stop_str_in_output: bool = False
    response_format: ResponseFormat | None = None
    echo: bool = False

    def _params(self, default_max_tokens: int | None, logprobs: int | None) -> dict[str, Any]:
        limits = (self.max_completion_tokens, self.max_tokens, default_max_tokens)
        params = sampling_settings(self) | {
            "max_tokens": next((limit for limit in limits if limit is not None), None),
            "no_stop_trim": self.no_stop_trim or self.include_stop_str_in_output,
            "logprobs": logprobs,
            "cache_ttl": self.cache_ttl(),
        }
        if self.response_format and (schema := self.response_format.constraint()) is not None:
            if self.json_schema is not None:
                raise RequestError("Give response_format or json_schema, not both.", "response_format")
            params["json_schema"] = schema
        return params


class CompletionBody(Body):
    UNSUPPORTED: ClassVar = Body.UNSUPPORTED | {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "add_special_tokens": (True,),
    }

    prompt: Any = Field(json_schema_extra=PROMPT)
    logprobs: StrictBool | int | None = None

    def params(self) -> dict[str, Any]:
        many = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        if many and len(self.prompt) * self.n > MAX_CHOICES:
            raise RequestError(f"A request takes up to {MAX_CHOICES:,} prompts times n. Split it.", "prompt")
        return self._params(
            16, None if self.logprobs is None or self.logprobs is False else int(self.logprobs)
        )


class FunctionTool(Cacheable):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Many[FunctionTool]


class ToolChoice(Fields):
    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class ChatBody(Body, ChatFields):
    UNSUPPORTED: ClassVar = Body.UNSUPPORTED | {
        "chat_template": (),
        "documents": ([],),
        "function_call": ("none", "auto"),
        "input_ids": (),
        "separate_reasoning": (True,),
    }

    messages: Any = Field(json_schema_extra=MESSAGES)
    logprobs: bool = False
    tools: Many[FunctionTool] = []
    tool_choice: ToolMode | ToolChoice = "auto"
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def params(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self._params(None, self.top_logprobs if self.logprobs else None)

    def chat(self) -> Chat:
        choice, allowed, parallel = self.tool_choice, None, self.parallel_tool_calls
        if isinstance(choice, ToolChoice):
            if choice.type == "function" and choice.function:
                allowed, parallel, choice = [choice.function.name], False, "required"
            elif choice.type == "allowed_tools" and (some := choice.allowed_tools):
                choice, allowed = some.mode, [tool.function.name for tool in some.tools]
            else:
                raise RequestError(f"tool_choice.{choice.type} is missing.", "tool_choice")
        return Chat(
            messages=self.messages,
            tools=[Tool(**dict(tool.function), cache_control=tool.cache_control) for tool in self.tools],
            tool_choice=choice,
            allowed_tools=allowed,
            parallel_tool_calls=parallel,
            reasoning_effort=self.reasoning_effort or self.reasoning.effort,
            template_kwargs=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )
