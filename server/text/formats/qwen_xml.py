"""Qwen's XML form. A value is bare text, so only the tool's schema can tell 1 from "1"."""

from collections.abc import Iterable, Mapping
from typing import Any

from radixserve.server.text.chat import Tool
from radixserve.server.text.formats.base import Tools
from radixserve.server.text.formats.reader import Reader, Step
from radixserve.server.text.formats.tagged import CLOSE, OPEN, Tagged
from radixserve.server.text.formats.values import dump, load
from radixserve.server.text.grammar.arguments import Arguments, Parameter
from radixserve.server.text.grammar.lark import ANY_TEXT, Lark, either, pattern, quote, without
from radixserve.server.text.grammar.schema import SPACED, alternatives, json_type

END_VALUE, END_CALL = "</parameter>", "</function>"
# Models sometimes leave out the last value's own tag.
_ENDS = (f"\n{END_VALUE}", END_VALUE, f"\n{END_CALL}")

# llguidance knows formats only inside JSON's quotes.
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

    def _read_call(self, reader: Reader, tools: Tools) -> Step[bool]:
        if not (name := (yield from _read_name(reader, "<function=", tools))):
            return False
        reader.call(name)
        root = tools[name].parameters if name in tools else {}
        schemas: dict[str, list[Any]] = {}
        for shape in alternatives(root, root):
            for key, schema in known.items() if isinstance(known := shape.get("properties"), Mapping) else ():
                schemas.setdefault(key, []).append(schema)
        reader.arguments("{")
        comma = ""
        while True:
            yield from reader.space()
            reader.mark()
            if not (key := (yield from _read_name(reader, "<parameter=", schemas))):
                stray = reader.since_mark()
                break
            reader.arguments(f"{comma}{dump(key)}: ")
            kinds = {str(each.get("type")) for each in alternatives({"anyOf": schemas.get(key)}, root)}
            comma = ", "
            if not (end := (yield from _read_value(reader, kinds))):
                return True  # Closing the JSON would pass off half a value as a whole one.
            if END_CALL in end:
                reader.arguments("}")
                return True
        if (yield from reader.take(END_CALL)) or (yield from reader.peek()):
            reader.arguments("}")
        reader.text(stray)
        return True

    def _call_rule(self, lark: Lark, tool: Tool) -> str:
        arguments = Arguments(tool)
        if arguments.free_form:
            key, text = lark.terminal(r'"<parameter=" /[^<>\n]+/ ">\n"'), _text_rule(lark, {})
            shapes = [f"({key} {text})*"]
        else:
            shapes = [
                " ".join(_parameter_rule(lark, arguments, each) for each in shape) or '""'
                for shape in arguments.shapes()
            ]
        head, tail = quote(f"\n<function={tool.name}>\n"), quote(f"{END_CALL}\n")
        return f"{head} {either(shapes)} {tail}"


def _read_name(reader: Reader, tag: str, known: Iterable[str]) -> Step[str]:
    if not (yield from reader.take(tag)):
        return ""
    odd = sorted((f"{name}>" for name in known if ">" in name or "\n" in name), key=len, reverse=True)
    if taken := (yield from reader.take(*odd)):
        return taken[:-1]
    name, end = yield from reader.field(">", "\n")
    return name if end == ">" else ""


def _read_value(reader: Reader, kinds: set[str]) -> Step[str]:
    """Returns the tag that ended it. Only what is sure to be a string can be passed on as it comes."""
    yield from reader.take("\n")
    if kinds == {"string"}:
        reader.arguments('"')
        end = yield from reader.until(lambda text: reader.arguments(dump(text)[1:-1]), *_ENDS)
        reader.arguments('"' if end else "")
        return end
    text, end = yield from reader.field(*_ENDS)
    value = load(text)
    kind = json_type(value)
    fits = kind in kinds or (kind == "integer" and "number" in kinds) or "string" not in kinds
    reader.arguments(dump(value if fits and kind != "string" else text) if end else text)
    return end


def _parameter_rule(lark: Lark, arguments: Arguments, parameter: Parameter) -> str:
    choices, end = arguments.alternatives(parameter.schema), f"\n{END_VALUE}\n"
    # Text is a terminal, and so is whatever it could be mistaken for: the lexer must see them together.
    values = [_text_rule(lark, each) for each in choices if each.get("type") in ("string", None)]
    for choice in choices:
        kind = choice.get("type")
        if kind in ("boolean", "null"):
            # Templates spell these as Python does.
            allowed = _listed(choice) or [True, False, None]
            words = [spell(v) for v in allowed if json_type(v) == kind for spell in (dump, str)]
            values += [quote(word + end) for word in words]
        elif kind not in ("string", None):
            schema = choice if len(choices) > 1 else parameter.schema
            values.append(f"{lark.json(arguments.standalone(schema, SPACED))} {quote(end)}")
    head = quote(f"<parameter={parameter.name}>\n")
    return lark.rule(f"{head} {either(values)}") + ("" if parameter.required else "?")


def _text_rule(lark: Lark, schema: Mapping[str, Any]) -> str:
    limits = [without(END_VALUE, f"\n{END_CALL}")]
    if listed := _listed(schema):
        limits = [either(quote(value) for value in listed if isinstance(value, str))]
    low, high = schema.get("minLength", 0), schema.get("maxLength")
    if not (isinstance(low, int) and isinstance(high, int | None)):
        raise ValueError("minLength and maxLength must be integers")
    if low or high is not None:
        limits.append(pattern(f"(?s:.{{{low},{'' if high is None else high}}})"))
    if schema.get("format") in _FORMATS:
        limits.append(pattern(_FORMATS[schema["format"]]))
    if isinstance(regex := schema.get("pattern"), str):
        # A schema's pattern may match anywhere, and a terminal matches the whole.
        tied = regex.endswith("$") and not regex.endswith(r"\$")
        inner = regex[: -1 if tied else None].removeprefix("^").replace("$|^", "|")
        before, after = ("" if each else ANY_TEXT for each in (regex.startswith("^"), tied))
        limits.append(f"({before} {pattern(inner, 'dw')} {after})")
    end = quote(f"\n{END_VALUE}\n")
    return lark.terminal(f"({' & '.join(limits)}) {end}")


def _listed(schema: Mapping[str, Any]) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum", [])
    if not isinstance(values, list):
        raise ValueError("enum must be a list")
    return values
