"""Qwen3-Coder's XML tool calls.

A parameter's value is bare text, so only the tool's schema can tell the number 1 from the string "1".
"""

from collections.abc import Iterable, Mapping
from typing import Any

from radixserve.server.text.chat import Tool
from radixserve.server.text.formats.base import Tools
from radixserve.server.text.formats.reader import Parsing, Reader
from radixserve.server.text.formats.tagged import CLOSE, OPEN, Tagged
from radixserve.server.text.formats.values import dump, load
from radixserve.server.text.grammar.arguments import Arguments, Parameter
from radixserve.server.text.grammar.lark import Lark, either, intersection, pattern, quote, without
from radixserve.server.text.grammar.schema import TEMPLATE_SPACING, alternatives, json_type

END_VALUE, END_CALL = "</parameter>", "</function>"
# Models sometimes leave out the closing tag of the last value, so the call's closing tag ends a value too.
_ENDS = (f"\n{END_VALUE}", END_VALUE, f"\n{END_CALL}")

# llguidance supports string formats only inside JSON's quotes, so bare values need these regexes.
_DATE = (
    r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31|02-29)"
)
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@[a-zA-Z0-9-]+(\.[a-zA-Z0-9-]+)+",
}


class QwenXml(Tagged):
    signature = "<function="
    openings = (f"\n\n{OPEN}", *Tagged.openings)

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        values = "".join(
            f"<parameter={key}>\n{value if isinstance(value, str) else dump(value)}\n{END_VALUE}\n"
            for key, value in arguments.items()
        )
        return f"{OPEN}\n<function={name}>\n{values}{END_CALL}\n{CLOSE}"

    def _read_call(self, reader: Reader, tools: Tools) -> Parsing[bool]:
        if not (name := (yield from _read_name(reader, "<function=", tools))):
            return False
        reader.emit_call(name)
        root = tools[name].parameters if name in tools else {}
        schemas: dict[str, list[Any]] = {}
        for shape in alternatives(root, root):
            for key, schema in known.items() if isinstance(known := shape.get("properties"), Mapping) else ():
                schemas.setdefault(key, []).append(schema)
        reader.emit_arguments("{")
        comma = ""
        while True:
            yield from reader.read_space()
            reader.mark()
            if not (key := (yield from _read_name(reader, "<parameter=", schemas))):
                stray = reader.since_mark()
                break
            reader.emit_arguments(f"{comma}{dump(key)}: ")
            kinds = {str(each.get("type")) for each in alternatives({"anyOf": schemas.get(key)}, root)}
            comma = ", "
            if not (end := (yield from _read_value(reader, kinds))):
                # The text ended inside a value. Closing the JSON would make that value look complete.
                return True
            if END_CALL in end:
                reader.emit_arguments("}")
                return True
        if (yield from reader.take(END_CALL)) or (yield from reader.peek()):
            reader.emit_arguments("}")
        reader.emit_text(stray)
        return True

    def _call_rule(self, lark: Lark, tool: Tool) -> str:
        arguments = Arguments(tool)
        if arguments.free_form:
            key, text = lark.terminal(r'"<parameter=" /[^<>\n]+/ ">\n"'), _text_rule(lark, arguments, {})
            shapes = [f"({key} {text})*"]
        else:
            shapes = [
                " ".join(_parameter_rule(lark, arguments, each) for each in shape) or '""'
                for shape in arguments.shapes()
            ]
        head, tail = quote(f"\n<function={tool.name}>\n"), quote(f"{END_CALL}\n")
        return f"{head} {either(shapes)} {tail}"


def _read_name(reader: Reader, tag: str, known: Iterable[str]) -> Parsing[str]:
    """Parse the name in an opening `tag`, or return "". Only a `known` name may hold ">" or a newline."""
    if not (yield from reader.take(tag)):
        return ""
    unusual = sorted((f"{name}>" for name in known if ">" in name or "\n" in name), key=len, reverse=True)
    if taken := (yield from reader.take(*unusual)):
        return taken[:-1]
    name, end = yield from reader.read_until(">", "\n")
    return name if end == ">" else ""


def _read_value(reader: Reader, kinds: set[str]) -> Parsing[str]:
    """Emit a parameter's value as JSON, and return the tag that ended it. `kinds` are its JSON types.

    A value is streamed only if it must be a string. Any other value is needed whole, to decide its type.
    """
    yield from reader.take("\n")
    if kinds == {"string"}:
        reader.emit_arguments('"')
        end = yield from reader.stream_until(lambda text: reader.emit_arguments(dump(text)[1:-1]), *_ENDS)
        reader.emit_arguments('"' if end else "")
        return end
    text, end = yield from reader.read_until(*_ENDS)
    value = load(text)
    kind = json_type(value)
    fits = kind in kinds or (kind == "integer" and "number" in kinds) or "string" not in kinds
    reader.emit_arguments(dump(value if fits and kind != "string" else text) if end else text)
    return end


def _parameter_rule(lark: Lark, arguments: Arguments, parameter: Parameter) -> str:
    choices, end = arguments.alternatives(parameter.schema), f"\n{END_VALUE}\n"
    # Text is a terminal. Any value that could be mistaken for text must be a terminal too, so that the lexer
    # considers them together.
    values = [_text_rule(lark, arguments, each) for each in choices if each.get("type") in ("string", None)]
    for choice in choices:
        kind = choice.get("type")
        if kind in ("boolean", "null"):
            # Templates write these as Python does, so both spellings are allowed.
            allowed = _enum_values(choice) or [True, False, None]
            words = [spell(v) for v in allowed if json_type(v) == kind for spell in (dump, str)]
            values += [quote(word + end) for word in words]
        elif kind not in ("string", None):
            schema = choice if len(choices) > 1 else parameter.schema
            values.append(f"{arguments.rule(lark, TEMPLATE_SPACING, schema)} {quote(end)}")
    head = quote(f"<parameter={parameter.name}>\n")
    return lark.rule(f"{head} {either(values)}") + ("" if parameter.required else "?")


def _text_rule(lark: Lark, arguments: Arguments, schema: Mapping[str, Any]) -> str:
    """Match a bare string value that fits `schema`, and its closing tag."""
    limits = [without(END_VALUE, f"\n{END_CALL}")]
    if listed := _enum_values(schema):
        limits = [either(quote(value) for value in listed if isinstance(value, str))]
    low, high = schema.get("minLength", 0), schema.get("maxLength")
    if not (isinstance(low, int) and isinstance(high, int | None)):
        raise ValueError("minLength and maxLength must be integers")
    if low or high is not None:
        limits.append(pattern(f"(?s:.{{{low},{'' if high is None else high}}})"))
    if schema.get("format") in _FORMATS:
        limits.append(pattern(_FORMATS[schema["format"]]))
    if regexes := arguments.regexes(lark, schema):
        limits.append(intersection(regexes))
    end = quote(f"\n{END_VALUE}\n")
    return lark.terminal(f"({' & '.join(limits)}) {end}")


def _enum_values(schema: Mapping[str, Any]) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum", [])
    if not isinstance(values, list):
        raise ValueError("enum must be a list")
    return values
