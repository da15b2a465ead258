"""Turns a pattern into regexes that each match a whole text, and have no anchors and no look-around."""

import functools
import itertools
import re

from radixserve.server.text.grammar.patterns.automaton import MAX_STEPS, Automaton, Budget
from radixserve.server.text.grammar.patterns.parser import Parser
from radixserve.server.text.grammar.patterns.tree import ANY_TEXT, EMPTY, END, START, Node, choice, sequence
from radixserve.server.text.grammar.probes import schema_compiles

MAX_CHARACTERS = 8192  # in a pattern that llguidance does not take as it is
MAX_REQUEST_STEPS = 4 * MAX_STEPS
MAX_PROBES = 2000  # patterns of one request to ask llguidance about, at a millisecond each
LOOKAROUND = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # It also finds word boundaries and back references.
_PASSWORD_RULE = re.compile(r"(\(\?=[.^][^()]*\)){2}")


class Patterns:
    """Converts the patterns of one request, and bounds the work that they take together."""

    def __init__(self) -> None:
        self._converted: dict[tuple[str, bool, bool], list[str] | str] = {}
        self._native: dict[str, bool] = {}
        self._steps = 0

    def is_native(self, pattern: str) -> bool:
        """Whether llguidance takes `pattern` in a schema as it is. After MAX_PROBES, this is a guess."""
        if pattern not in self._native:
            if len(self._native) == MAX_PROBES:
                return not LOOKAROUND.search(pattern)
            # Allowing null keeps the schema valid when the pattern matches no text.
            self._native[pattern] = schema_compiles({"type": ["string", "null"], "pattern": pattern})
        return self._native[pattern]

    def convert(self, pattern: str, in_schema: bool, split: bool = True) -> list[str]:
        """Return regexes that a text matches all of, if it fits `pattern`. Raises ValueError with the cause.

        A pattern `in_schema` may match anywhere in the text, and its \\w is ASCII. Without `split`, the
        result is one regex.
        """
        key = pattern, in_schema, split
        if key not in self._converted:
            if self._steps > MAX_REQUEST_STEPS and not self.is_native(pattern):
                raise ValueError("the request has too many patterns that need converting. Use fewer")
            self._converted[key], steps = _convert(*key, self.is_native(pattern))
            self._steps += steps
        if isinstance(result := self._converted[key], str):
            raise ValueError(f"in the pattern {pattern!r:.80}, {result}" if in_schema else result)
        return result


@functools.lru_cache(maxsize=256)
def _convert(pattern: str, in_schema: bool, split: bool, native: bool) -> tuple[list[str] | str, int]:
    """Return the regexes or an error message, and the steps that the work took.

    The error is returned so that it is cached too, since an agent sends the same tools on every turn.
    """
    budget = Budget()
    try:
        if not native:
            budget.spend(min(len(pattern), MAX_CHARACTERS))
            if len(pattern) > MAX_CHARACTERS:
                raise ValueError(f"it is not in Rust's syntax, and has over {MAX_CHARACTERS:,} characters")
        parts = _parts(pattern, in_schema, split, native)
        nodes = [
            Automaton(part, budget).without_lookaround() if part.looks_around else part for part in parts
        ]
    except ValueError as error:
        return str(error), budget.steps
    return [node.text for node in nodes], budget.steps


def _parts(pattern: str, in_schema: bool, split: bool, native: bool) -> list[Node]:
    """Parse `pattern`, and split off the lookaheads at its start, as in a password rule.

    llguidance intersects the parts lazily, whereas one automaton would need a state for each combination.
    """
    root = Parser(pattern, "dw" if in_schema else "d", rust=native).parse()
    # A password rule often lacks its ^. Holding it to the start of the text lets its lookaheads be split off.
    searches = in_schema and not (split and _PASSWORD_RULE.match(pattern))
    root = _strip(_strip(root, START, ANY_TEXT if searches else EMPTY), END, ANY_TEXT if in_schema else EMPTY)
    checks = list(itertools.takewhile(lambda item: split and item.zero_width, root.items))
    parts = [sequence(root.items[len(checks) :])]
    for check in checks:
        if check.kind == "ahead" and not check.negated:
            parts.append(_strip(_strip(check.children[0], START, EMPTY), END, ANY_TEXT))
        elif check is not START:
            parts.append(sequence([check, ANY_TEXT]))
    return parts


def _strip(node: Node, anchor: Node, padding: Node) -> Node:
    """Drop `anchor`, START or END, from that side of `node`. An option that lacks it gets `padding` there."""
    direction = 1 if anchor is START else -1
    outer, *rest = node.items[::direction] or [EMPTY]
    if outer is anchor:
        side = []
    elif outer.kind == "choice" and outer.looks_around:
        side = [choice(_strip(option, anchor, padding) for option in outer.children)]
    else:
        side = [padding, outer]
    return sequence([*side, *rest][::direction])
