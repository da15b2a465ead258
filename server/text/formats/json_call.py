"""Reads a call that is a JSON object of a name and arguments."""

from collections.abc import Container

from radixserve.server.text.formats.reader import Reader, Step
from radixserve.server.text.formats.values import dump, load


def read_json_call(reader: Reader, names: Container[str] | None) -> Step[bool]:
    """Whether there was one. Where no marker says that it is a call, it must have one of `names`."""
    if not (yield from reader.take("{")):
        return False
    name, early, called = "", None, False
    while True:
        key = load((yield from reader.whole_value()))
        if not (yield from reader.take(":")):
            break
        yield from reader.space()
        if key not in ("arguments", "parameters") or called:
            if names is not None and key not in ("name", "function", "type") and not called:
                return False
            value = load((yield from reader.whole_value()))
            if key in ("name", "function") and isinstance(value, str) and not called:
                name = value if names is None or value in names else ""
                if not name:
                    return False
        elif name and (yield from reader.peek()) == "{":
            reader.call(name)
            called = True
            yield from reader.value(reader.arguments)
        else:
            early = yield from reader.whole_value()
        yield from reader.space()
        if not (yield from reader.take(",")):
            break
    closed = yield from reader.take("}")
    if called or not (name and closed):
        return called
    # The arguments came before the name, or as a string of JSON, or not at all.
    arguments = load(early or "null")
    reader.call(name)
    reader.arguments(arguments or "{}" if isinstance(arguments, str) else dump(arguments or {}))
    return True
