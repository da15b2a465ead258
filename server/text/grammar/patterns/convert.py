"""Turns a pattern into regexes that each match a whole text, and have no anchors and no look-around."""

import functools
import itertools

from radixserve.server.text.grammar.patterns.automaton import Automaton
from radixserve.server.text.grammar.patterns.parser import Parser
from radixserve.server.text.grammar.patterns.tree import ANY_TEXT, EMPTY, END, START, Node, choice, sequence

MAX_AUTOMATA = 64  # in one request


class Patterns:
    """Converts the patterns of one request, and bounds the work that they take together."""

    def __init__(self) -> None:
        self._automata: set[Node] = set()

    def convert(self, pattern: str, in_schema: bool, split: bool = True) -> list[str]:
        """Return regexes that a text matches all of if it fits `pattern`. Raises ValueError if there are none.

        A pattern `in_schema` may match anywhere in the text, and its \\w is ASCII. Without `split`, the result
        is one regex.
        """
        regexes = []
        for node in _parts(pattern, in_schema, split):
            if node.looks_around and node not in self._automata:
                if len(self._automata) == MAX_AUTOMATA:
                    raise ValueError(f"the request has over {MAX_AUTOMATA} distinct uses of look-around")
                self._automata.add(node)
            if isinstance(text := _without_lookaround(node) if node.looks_around else node.text, ValueError):
                raise ValueError(*text.args)
            regexes.append(text)
        return regexes


@functools.lru_cache(maxsize=256)
def _parts(pattern: str, in_schema: bool, split: bool) -> list[Node]:
    """Parse `pattern`, and split off the lookaheads at its start, as in a password rule.

    llguidance intersects the parts lazily, whereas one automaton would need a state for each combination.
    """
    root = Parser(pattern, "dw" if in_schema else "d").parse()
    # A password rule often lacks its ^. Holding it to the start of the text lets its lookaheads be split off.
    searches = in_schema and not pattern.startswith(("(?=.*", "(?=^"))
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


@functools.lru_cache(maxsize=256)
def _without_lookaround(node: Node) -> str | ValueError:
    """An error is returned, so that it is cached too: an agent sends the same tools on every turn."""
    try:
        return Automaton(node).without_lookaround().text
    except ValueError as error:
        return ValueError(*error.args)
