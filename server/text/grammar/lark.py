"""Writes a grammar in llguidance's Lark, a rule at a time."""

import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

MAX_GRAMMAR_CHARACTERS = 2**20
ANY_TEXT = "/(?s:.*)/"
# Otherwise llguidance looks ahead for as long as only one byte fits, which in some grammars is for ever.
OPTIONS = '%llguidance {"no_forcing": true}'


def quote(text: str) -> str:
    """Matches `text`, whatever is in it."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def pattern(regex: str, ascii_classes: str = "d") -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(regex, ascii_classes)}/"


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def without(*markers: str) -> str:
    """For a terminal: any text that has none of `markers`."""
    return f"({ANY_TEXT} & ~({ANY_TEXT} {either(map(quote, markers))} {ANY_TEXT}))"


class Lark:
    """Each method returns an expression for use in later rules. `tokens` are the tokenizer's added ones.

    The lexer is greedy and never backs up, so text and the marker that ends it must be one terminal.
    """

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self.tokens = tokens
        self._names: dict[tuple[str, str], str] = {}
        self._nested: list[dict[str, str]] = []
        self._size = 0

    def rule(self, body: str) -> str:
        return self._define("rule", body)

    def terminal(self, body: str) -> str:
        return self._define("TERMINAL", body)

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(f"%json {json.dumps(schema)}")

    def nested(self, grammar: str) -> str:
        """A whole grammar, whose names stay its own."""
        name = f"nested{len(self._nested)}"
        self._nested.append({"name": name, "lark_grammar": f"{grammar}\n{OPTIONS}\n"})
        return f"@{name}"

    def literal(self, *pieces: str) -> str:
        """A piece that is an added token matches that token, which llguidance never takes for text."""
        parts = []
        for is_token, group in itertools.groupby(pieces, self.tokens.__contains__):
            run = list(group)
            parts += [f"<[{self.tokens[piece]}]>" for piece in run] if is_token else [quote("".join(run))]
        return " ".join(parts)

    def through(self, marker: str) -> str:
        """Any text, up to and with the first `marker`."""
        if marker in self.tokens:
            return f"{self.terminal(without(marker))} {self.literal(marker)}"
        return self.terminal(f"{without(marker)} {quote(marker)}")

    def finish(self, start: str) -> str:
        rules = [f"{name}: {body}" for (_, body), name in self._names.items()]
        top = {"lark_grammar": "\n".join([OPTIONS, f"start: {start}", *rules])}
        return json.dumps({"grammars": [top, *self._nested]})

    def _define(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            self._names[kind, body] = f"{kind}{len(self._names)}"
            self._size += len(body)
        if self._size > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(f"its grammar is over {MAX_GRAMMAR_CHARACTERS:,} characters")
        return self._names[kind, body]
