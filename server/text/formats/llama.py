"""Llama's JSON and Python forms. Calls are the whole answer, and need not begin with a marker."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from radixserve.server.text.chat import Tool
from radixserve.server.text.formats.base import CallFormat, Tools
from radixserve.server.text.formats.json_call import read_json_call
from radixserve.server.text.formats.reader import Reader, Step
from radixserve.server.text.formats.values import dump, load
from radixserve.server.text.grammar.arguments import Arguments, Parameter
from radixserve.server.text.grammar.lark import ANY_TEXT, Lark, either, quote, without
from radixserve.server.text.grammar.schema import BOUNDED, SPACED

TAG, START, END = "<|python_tag|>", "<|python_start|>", "<|python_end|>"
_KEYWORD = re.compile(r"([\w-]+)\s*=\s*")


class Llama(CallFormat):
    """Its models write either form, whichever the template shows, so both are always read."""

    markers = (TAG, START, END)

    def read(self, reader: Reader, tools: Tools) -> Step[None]:
        yield from _read_calls(reader, tools, tagged=False)
        while marker := (yield from reader.until(reader.text, *self.markers)):
            if marker != END:
                yield from _read_calls(reader, tools, tagged=True)

    def free_rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        # Beside calls, text cannot begin with a brace at all: the lexer must choose at the first byte.
        brace = r"\{" if tools else r'\{\s*"(name|function|type|parameters|arguments)"'
        call = rf"/\s*({brace}|\[\s*[\w.-]+\()/"
        text = lark.terminal(f"{without(TAG, START)} & ~({call} {ANY_TEXT})")
        return either([text, self.calls_rule(lark, tools, parallel)]) if tools else text


class LlamaJson(Llama):
    signature = r'\{"name": [^{}]*"parameters": '

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return dump({"name": name, "parameters": arguments})

    def calls_rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        return _json_rule(lark, tools, SPACED)

    def constrained_rule(self, lark: Lark, answer: str, tools: Sequence[Tool], parallel: bool) -> str:
        # Both may begin with a brace, and llguidance keeps two schemas open only if they are spaced alike.
        return either([answer, _json_rule(lark, tools, BOUNDED)]) if tools else answer


class LlamaPython(Llama):
    signature = r"\[\w+\(\w+="

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"[{name}({', '.join(f'{key}={dump(value)}' for key, value in arguments.items())})]"

    def calls_rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        first, later = [], []
        for tool in tools:
            arguments = _python_rule(lark, Arguments(tool))
            first.append(f"{quote(f'[{tool.name}(')} {arguments}")
            later.append(f"{quote(f', {tool.name}(')} {arguments}")
        return f'{either(first)} {f"{either(later)}*" if parallel else ""} "]"'


def _read_calls(reader: Reader, tools: Tools, tagged: bool) -> Step[None]:
    called = False
    while True:
        reader.mark()
        yield from reader.space()
        if called and (yield from reader.take(";", ",", "]")):
            reader.since_mark()
            continue
        listed = yield from reader.take("[")
        yield from reader.space()
        if (yield from reader.peek()) == "{":
            found = yield from read_json_call(reader, None if tagged else tools)
        else:
            found = bool(listed or tagged or called) and (yield from _read_python_call(reader, tools))
        if not found:
            rest = reader.since_mark()
            reader.text("" if called and rest.isspace() and not (yield from reader.peek()) else rest)
            return
        called = True


def _read_python_call(reader: Reader, tools: Tools) -> Step[bool]:
    heads = {name + opening: name for name in tools for opening in ("(", ".call(")}
    if not (head := (yield from reader.take(*sorted(heads, key=len, reverse=True)))):
        return False
    reader.call(heads[head])
    known = (tools[heads[head]].parameters or {}).get("properties")
    names = list(known) if isinstance(known, Mapping) else []
    reader.arguments("{")
    position = 0
    while True:
        yield from reader.space()
        if (yield from reader.take(")")) or (yield from reader.peek()) == "]":
            reader.arguments("}")
            return True
        key = (yield from reader.take(*(f"{name}=" for name in names)))[:-1]
        if not (text := (yield from reader.whole_value())):
            return True
        if not key and (named := _KEYWORD.match(text)):
            key, text = named[1], text[named.end() :]
        key = key or (names[position] if position < len(names) else str(position))
        value = dump(load(text)) if (yield from reader.peek()) else text
        reader.arguments(f"{', ' if position else ''}{dump(key)}: {value}")
        position += 1
        yield from reader.space()
        yield from reader.take(",")


def _json_rule(lark: Lark, tools: Sequence[Tool], spacing: Mapping[str, Any]) -> str:
    """One call: the templates allow no more in a message."""
    calls = []
    for tool in tools:
        arguments = Arguments(tool)
        parts = {"name": {"const": tool.name}, "parameters": arguments.root}
        call = {"type": "object", "properties": parts, "required": list(parts), "additionalProperties": False}
        calls.append(lark.json(arguments.standalone(call, spacing)))
    return (f"{lark.literal(TAG)}? " if TAG in lark.tokens else "") + either(calls)


def _python_rule(lark: Lark, arguments: Arguments) -> str:
    """What follows the opening bracket. Values are JSON, and booleans and None may be Python's."""

    def value(parameter: Parameter) -> str:
        plain = [each for each in arguments.alternatives(parameter.schema) if len(each) == 1]
        words = ['"True" | "False"'] * ({"type": "boolean"} in plain) + ['"None"'] * (
            {"type": "null"} in plain
        )
        return either([lark.json(arguments.standalone(parameter.schema, SPACED)), *words])

    if arguments.free_form:
        anything = value(Parameter("", {}, True))
        return lark.rule(rf'(/\w+=/ {anything} (/, \w+=/ {anything})*)? ")"')
    shapes = []
    for shape in arguments.shapes():
        first = later = '")"'  # the rest of the call, before any argument and after one
        for each in reversed(shape):
            rest = f"{value(each)} {later}"
            first, later = (
                lark.rule(f"{quote(f'{comma}{each.name}=')} {rest}" + ("" if each.required else f" | {skip}"))
                for comma, skip in (("", first), (", ", later))
            )
        shapes.append(first)
    return lark.rule(either(shapes))
