"""The grammar of a whole answer, checked before anything runs."""

import functools
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from radixserve.errors import RequestError
from radixserve.server.text.chat import Chat, Tool
from radixserve.server.text.formats.layout import Layout
from radixserve.server.text.grammar.arguments import Arguments
from radixserve.server.text.grammar.gbnf import to_lark
from radixserve.server.text.grammar.lark import Lark, pattern
from radixserve.server.text.grammar.schema import BOUNDED, Schema
from radixserve.server.text.params import SamplingParams

MAX_REMEMBERED = 4096
MAX_ERROR_LENGTH = 400


class GrammarBuilder:
    """`tokens` are the tokenizer's added ones. Threads may share it."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        self._valid: set[bytes] = set()  # digests

    def completion(self, params: SamplingParams) -> str | None:
        if not params.constraint:
            return None
        return self._checked(params.constraint, lambda lark: _constraint(lark, params))

    def chat(self, chat: Chat, layout: Layout, params: SamplingParams) -> str | None:
        """A regex or an EBNF is the whole of the answer. A JSON schema leaves the choice of a call."""
        required, field = chat.tool_choice == "required", params.constraint
        if required and not layout.parses_calls:
            raise RequestError(
                "tool_choice cannot require a call: --tool-call-parser is none.", "tool_choice"
            )
        if required and field in ("regex", "ebnf"):
            raise RequestError(f"{field} cannot constrain an answer that must be a tool call.", field)
        calls, parallel = layout.calls, chat.parallel_tool_calls
        tools = chat.callable if layout.parses_calls and field in (None, "json_schema") else []
        limited = len(tools) < len(chat.tools) or any(tool.strict for tool in tools)
        if not (required or field or (limited and layout.parses_calls)):
            return None

        def answer(lark: Lark) -> str:
            if not (required or field):
                return layout.rule(lark, calls.free_rule(lark, tools, parallel), free=True)
            # Where an untrained model means to go on in prose, it would be forced into call after call.
            many = parallel and layout.trained
            if required:
                return layout.rule(lark, calls.calls_rule(lark, tools, many), free=False)
            return layout.rule(
                lark, calls.constrained_rule(lark, _constraint(lark, params), tools, many), free=False
            )

        try:
            grammar = self._checked(field or "tools", answer)
        except RequestError:
            # Name the one at fault. A tool that is held to its schema only for another's sake may go free.
            self._check_tools(chat, [tool for tool in tools if required or tool.strict])
            tools = [self._loosened(tool) for tool in tools]
            grammar = self._checked(field or "tools", answer)
        # The rule for a bare XML value skips the keywords that it cannot enforce, and refuses none.
        self._check_tools(chat, [tool for tool in tools if tool.strict])
        return grammar

    def _loosened(self, tool: Tool) -> Tool:
        with suppress(RequestError):
            self._checked("tools", functools.partial(_alone, tool=tool))
            return tool
        return replace(tool, parameters={"type": "object"})

    def _check_tools(self, chat: Chat, tools: Sequence[Tool]) -> None:
        places = {tool.name: i for i, tool in enumerate(chat.tools)}
        for tool in tools:
            self._checked(f"tools.{places[tool.name]}.parameters", functools.partial(_alone, tool=tool))

    def _checked(self, place: str, start: Callable[[Lark], str]) -> str:
        from llguidance import LLMatcher

        lark, problem = Lark(self._tokens), "it is nested too deeply"
        with suppress(RecursionError):
            try:
                grammar = lark.finish(start(lark))
                digest = hashlib.sha256(grammar.encode()).digest()
                problem = "" if digest in self._valid else LLMatcher.validate_grammar(grammar)
            except ValueError as error:
                problem = str(error)
        if problem:
            raise RequestError(f"{place} is invalid: {_brief(problem)}.", place.partition(".")[0])
        if len(self._valid) >= MAX_REMEMBERED:
            self._valid.clear()
        self._valid.add(digest)
        return grammar


def _alone(lark: Lark, tool: Tool) -> str:
    arguments = Arguments(tool)
    return lark.json(arguments.standalone(arguments.root, BOUNDED))


def _constraint(lark: Lark, params: SamplingParams) -> str:
    if params.regex is not None:
        return lark.terminal(pattern(params.regex))
    if params.ebnf is not None:
        return lark.nested(to_lark(params.ebnf))
    assert params.json_schema is not None
    schema = Schema(params.json_schema)
    return lark.json(schema.standalone(schema.root, BOUNDED))


def _brief(problem: str) -> str:
    """Without llguidance's listing of the grammar, which is not the text that the user wrote."""
    cause = re.split(r"\n *\d+ \| ", problem)[0]
    return " ".join(re.sub(r"^at \d+\(\d+\): ", "", cause).split())[:MAX_ERROR_LENGTH].rstrip(".")
