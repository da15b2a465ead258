"""The request bodies of /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from radixserve.errors import RequestError
from radixserve.server.api.anthropic.blocks import Message, Texts, chat_messages
from radixserve.server.api.bodies import (
    Cacheable,
    Fields,
    JsonSchemaFormat,
    Many,
    RequestFields,
    sampling_settings,
    tagged_union,
)
from radixserve.server.text.chat import MAX_TOOLS, Chat, Tool
from radixserve.server.text.conversation import MAX_MESSAGES
from radixserve.server.text.params import MAX_STOP_LENGTH, MAX_STOPS

# Templates take a reasoning effort, not a budget of tokens. These are the smallest budgets that count as
# medium and as high.
MEDIUM_BUDGET, HIGH_BUDGET = 4096, 16_384


class CustomTool(Cacheable):
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingOptions(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)

    def effort(self) -> str | None:
        if (budget := self.budget_tokens) is None:
            return None
        return "low" if budget < MEDIUM_BUDGET else "medium" if budget < HIGH_BUDGET else "high"


class OutputOptions(Fields):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: JsonSchemaFormat | None = None


class PromptBody(Fields):
    """What both routes take."""

    UNSUPPORTED: ClassVar = {
        "mcp_servers": ([],),
        **dict.fromkeys(["compaction", "container", "resumption", "thread"], ()),
    }

    model: str | None = None
    cache_salt: str | None = None
    system: Texts = []
    messages: Many[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Many[Annotated[CustomTool, tagged_union("custom", custom=CustomTool)]] = Field(
        [], max_length=MAX_TOOLS
    )
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions = OutputOptions()
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def effort(self) -> str | None:
        """The reasoning effort.

        Thinking is off unless the request asks for it, because apps read the answer from the first block.
        """
        if self.thinking is None:
            return self.output_config.effort or "none"
        if self.thinking.type == "disabled":
            return "none"
        return self.output_config.effort or self.thinking.effort()

    def chat(self) -> Chat:
        choice, named = self.tool_choice, self.tool_choice.type == "tool"
        if named and choice.name is None:
            raise RequestError("tool_choice.name is missing.", "tool_choice")
        messages = chat_messages(self.system, self.messages)
        # A final assistant message is a prefill, which the answer continues.
        prefill = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        if prefill and not messages[-1]["content"]:
            messages, prefill = messages[:-1], False
        return Chat(
            messages=messages,
            tools=[
                Tool(
                    name=tool.name,
                    description=tool.description,
                    parameters=tool.input_schema,
                    strict=tool.strict,
                    cache_control=tool.cache_control,
                )
                for tool in self.tools
            ],
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            allowed_tools=[choice.name or ""] if named else None,
            parallel_tool_calls=not (named or choice.disable_parallel_tool_use),
            reasoning_effort=self.effort,
            template_kwargs=self.chat_template_kwargs,
            continue_final_message=prefill,
        )


class MessageBody(PromptBody, RequestFields):
    max_tokens: int = Field(ge=0)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: Many[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]] = Field([], max_length=MAX_STOPS)
    output_format: JsonSchemaFormat | None = None  # where older SDKs put output_config.format

    def params(self) -> dict[str, Any]:
        form = self.output_config.format or self.output_format
        return sampling_settings(self) | {
            "cache_ttl": self.cache_ttl(),
            "stop": self.stop_sequences,
            "json_schema": form.schema_ if form else None,
        }
