"""Parses a tool call that is written as a JSON object with a name and arguments."""

from collections.abc import Container

from radixserve.server.text.formats.reader import Parsing, Reader
from radixserve.server.text.formats.values import dump, load


def read_json_call(reader: Reader, names: Container[str] | None) -> Parsing[bool]:
    """Parse one call, and return whether the text was a call.

    Pass `names` where no marker has announced a call. The object then counts as a call only if it names one
    of them.
    """
    if not (yield from reader.take("{")):
        return False
    # `deferred` holds arguments that could not be streamed, and `called` is set once the call is emitted.
    name, deferred, called = "", None, False
    while True:
        key = load((yield from reader.read_value()))
        if not (yield from reader.take(":")):
            break
        yield from reader.read_space()
        if key not in ("arguments", "parameters") or called:
            if names is not None and key not in ("name", "function", "type") and not called:
                return False
            value = load((yield from reader.read_value()))
            if key in ("name", "function") and isinstance(value, str) and not called:
                name = value if names is None or value in names else ""
                if not name:
                    return False
        elif name and (yield from reader.peek()) == "{":
            reader.emit_call(name)
            called = True
            yield from reader.stream_value(reader.emit_arguments)
        else:
            deferred = yield from reader.read_value()
        yield from reader.read_space()
        if not (yield from reader.take(",")):
            break
    closed = yield from reader.take("}")
    if called or not (name and closed):
        return called
    # The arguments came before the name, or as a string of JSON, or not at all.
    arguments = load(deferred or "null")
    reader.emit_call(name)
    reader.emit_arguments(arguments or "{}" if isinstance(arguments, str) else dump(arguments or {}))
    return True
