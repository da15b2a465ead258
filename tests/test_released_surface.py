"""Holds the released names, parameters, flags and routes. The surface may grow, but never shrink.

To record a new release: python -m tests.test_released_surface > tests/released_surface.txt
"""

import argparse
import dataclasses
import inspect
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import radixserve
from radixserve import cache, cli
from radixserve.server.api.app import create_app
from radixserve.server.options import ServerOptions, TextOptions

RECORD = Path(__file__).with_name("released_surface.txt")
HEADER = "# Each line holds for every owner in the brackets above it. test_released_surface.py checks them."
SPECIAL_METHODS = {"__bytes__", "__iter__", "__len__", "__str__"}


def instances():
    """An object of each class that sets public attributes in its constructor."""
    request, key = SimpleNamespace(lease=None), cache.RadixKey([1])
    cache.RadixCache(8).match_prefix(cache.MatchPrefixParams(key, request))
    objects = [
        cache.ChunkCache(8),
        cache.RadixCache(8),
        cache.LMCRadixCache(8),
        cache.SWARadixCache({"full": 8, "window": 8}, 2),
        cache.MambaRadixCache({"full": 8, "recurrent": 8}),
    ]
    return {cache.Lease: request.lease} | {type(each): each for each in objects}


def calls(name, parameters, shortened):
    """The ways to call a function. An optional keyword-only parameter has a line of its own.

    If `shortened`, the call is also given without its last optional parameters, as an earlier release
    may have had it.
    """
    parameters = [each.replace(annotation=each.empty) for each in parameters]
    keywords = [each for each in parameters if each.kind == each.KEYWORD_ONLY]
    variadic = [each for each in parameters if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    positional = [each for each in parameters if each not in keywords + variadic]
    required = [each for each in keywords if each.default is each.empty]
    while True:
        listed = sorted(positional + required + variadic, key=lambda each: each.kind)
        yield f"{name}{inspect.Signature(listed)}"
        if not (shortened and positional) or positional.pop().default is inspect.Parameter.empty:
            break
    yield from (f"{name}(..., {each})" for each in keywords if each not in required)


def class_lines(cls, exported, instance, shortened):
    for base in cls.__mro__[1:-1]:
        if base in exported or base.__module__ == "builtins":
            yield f"subclass of {base.__name__}"
    if not issubclass(cls, Exception) and cls is not cache.CacheRequest:
        yield from calls("__init__", inspect.signature(cls).parameters.values(), shortened)
    ours = [base for base in cls.__mro__ if base.__module__.startswith("radixserve")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(names | set(getattr(instance, "__dict__", ()))):
        if name.startswith("_") and name not in SPECIAL_METHODS:
            continue
        if inspect.isfunction(method := getattr(cls, name, None)):
            _self, *parameters = inspect.signature(method).parameters.values()
            yield from calls(name, parameters, shortened)
        else:
            yield name


def flag_lines(command):
    """Runs a command as far as its parser, and describes the parser's arguments."""
    with (
        mock.patch.object(sys, "argv", ["radixserve", command]),
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=EOFError) as spy,
        pytest.raises(EOFError),
    ):
        cli.main()
    for action in spy.call_args.args[0]._actions:
        for flag in action.option_strings or [action.dest.upper()]:
            yield flag if action.nargs == 0 else f"{flag} defaults to {action.default!r}"
            yield from (f"{flag} takes {choice}" for choice in action.choices or ())


def surface(shortened):
    """Today's surface, as pairs of an owner and a line."""
    modules = radixserve, cache
    exported, samples = [getattr(each, name) for each in modules for name in each.__all__], instances()
    for module in modules:
        yield from ((module.__name__, name) for name in module.__all__)
    for cls in filter(inspect.isclass, exported):
        yield from ((cls.__name__, line) for line in class_lines(cls, exported, samples.get(cls), shortened))
    for option in dataclasses.fields(TextOptions):
        yield "LLM", f"__init__(..., {option.name}={option.default!r})"
    for command in ("serve", "chat"):
        yield from ((f"radixserve {command}", line) for line in flag_lines(command))
    for route in create_app(mock.MagicMock(options=ServerOptions())).routes:
        yield from (("routes", f"{method} {route.path}") for method in sorted(route.methods))


def released():
    owners = []
    for line in RECORD.read_text().splitlines():
        if line.startswith("["):
            owners = line.strip("[]").split(", ")
        elif line and not line.startswith("#"):
            yield from ((owner, line) for owner in owners)


def test_nothing_that_was_released_is_missing():
    today = set(surface(shortened=True))
    missing = [f"{owner}: {line}" for owner, line in released() if (owner, line) not in today]
    assert not missing, "These were released, and are gone or changed:\n" + "\n".join(missing)


@pytest.mark.parametrize(
    ("function", "holds"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a, b=1, new=0, *, newer=0, c=2: None, True),
        (lambda a, new=0, b=1, *, c=2: None, False),
        (lambda a, b=1, *, new, c=2: None, False),
        (lambda a, b=0, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda renamed, b=1, *, c=2: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_a_function_may_only_gain_optional_parameters(function, holds):
    today = set(calls("f", inspect.signature(function).parameters.values(), shortened=True))
    assert (today >= {"f(a, b=1)", "f(..., c=2)"}) == holds


def print_record():
    owners, sections = defaultdict(list), defaultdict(list)
    for owner, line in surface(shortened=False):
        family = "caches" if owner.endswith("Cache") else owner  # The caches share most of their lines.
        owners[family, line].append(owner)
    for (_, line), names in owners.items():
        sections[", ".join(names)].append(line)
    print(HEADER)
    for names, lines in sections.items():
        print(f"\n[{names}]", *lines, sep="\n")


if __name__ == "__main__":
    print_record()
