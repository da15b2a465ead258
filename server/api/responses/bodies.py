"""The request body of /v1/responses."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from radixserve.errors import RequestError
from radixserve.server.api.bodies import (
    ChatFields,
    Fields,
    Function,
    JsonSchemaFormat,
    Many,
    RequestFields,
    SamplingFields,
    sampling_settings,
    string_shorthand,
    tagged_union,
)
from radixserve.server.api.responses.items import Item, chat_messages, full_name
from radixserve.server.text.chat import MAX_NAME_LENGTH, MAX_TOOLS, Chat, Tool, ToolMode
from radixserve.server.text.conversation import MAX_MESSAGES


class FunctionTool(Function):
    type: Literal["function"] = "function"


class Namespace(Fields):
    type: Literal["namespace"]
    name: str = Field(max_length=MAX_NAME_LENGTH)
    description: str = ""
    tools: Many[Annotated[FunctionTool, tagged_union("function", function=FunctionTool)]] = Field(
        max_length=MAX_TOOLS
    )


class NamedTool(Fields):
    type: Literal["function"]
    name: str
    namespace: str | None = Field(None, exclude=True)


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Many[Annotated[NamedTool, tagged_union(function=NamedTool)]] = Field(max_length=MAX_TOOLS)


class PlainFormat(Fields):
    type: Literal["text", "json_object"] = "text"


class SchemaFormat(JsonSchemaFormat):
    name: str = "response"
    strict: bool | None = None


class TextOptions(Fields):
    format: Annotated[
        PlainFormat | SchemaFormat,
        tagged_union(text=PlainFormat, json_object=PlainFormat, json_schema=SchemaFormat),
    ] = PlainFormat()

    def constraint(self) -> dict[str, Any] | None:
        """Return the JSON schema that the answer must fit, or None for plain text."""
        if isinstance(self.format, SchemaFormat):
            return self.format.schema_
        return {"type": "object"} if self.format.type == "json_object" else None


class CacheOptions(Fields):
    UNSUPPORTED: ClassVar = {"prewarm": (False,)}


class ResponseBody(SamplingFields, RequestFields, ChatFields):
    UNSUPPORTED: ClassVar = SamplingFields.UNSUPPORTED | {
        "background": (False,),
        "context_management": ([],),
        "min_tokens": (0,),
        "n": (1,),
        **dict.fromkeys(["conversation", "previous_response_id", "prompt", "moderation"], ()),
        **dict.fromkeys(["json_schema", "response_format"], ()),
    }

    input: Annotated[
        Many[Item], Field(max_length=MAX_MESSAGES), string_shorthand("content", role="user")
    ] = []
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: Many[
        Annotated[FunctionTool | Namespace, tagged_union(function=FunctionTool, namespace=Namespace)]
    ] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[
        ToolMode | NamedTool | AllowedTools,
        tagged_union(or_text=True, function=NamedTool, allowed_tools=AllowedTools),
    ] = "auto"
    text: TextOptions = TextOptions()
    include: Many[str] = []
    metadata: dict[str, str] = {}
    prompt_cache_options: CacheOptions | None = None

    def params(self) -> dict[str, Any]:
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return sampling_settings(self) | {
            "max_tokens": self.max_output_tokens,
            "logprobs": self.top_logprobs if scored else None,
            "json_schema": self.text.constraint(),
            "cache_ttl": self.cache_ttl(),
        }

    def functions(self) -> list[tuple[str | None, Function]]:
        """List every function tool with the name of its namespace, or with None if it has no namespace."""
        found: list[tuple[str | None, Function]] = []
        for tool in self.tools:
            found += (
                [(tool.name, each) for each in tool.tools] if isinstance(tool, Namespace) else [(None, tool)]
            )
        return found

    def chat(self) -> Chat:
        if not (self.input or self.instructions):
            raise RequestError("input must be text, or a list of at least one item.", "input")
        choice, allowed, parallel = self.tool_choice, None, self.parallel_tool_calls
        if isinstance(choice, NamedTool):
            allowed, parallel, choice = [choice], False, "required"
        elif isinstance(choice, AllowedTools):
            allowed, choice = choice.tools, choice.mode
        return Chat(
            messages=chat_messages(self.instructions, self.input),
            tools=[
                Tool(
                    name=full_name(space, f.name),
                    description=f.description,
                    parameters=f.parameters,
                    strict=f.strict,
                )
                for space, f in self.functions()
            ],
            tool_choice=choice,
            allowed_tools=None if allowed is None else [full_name(t.namespace, t.name) for t in allowed],
            parallel_tool_calls=parallel,
            reasoning_effort=self.reasoning.effort,
            template_kwargs=self.chat_template_kwargs,
        )
