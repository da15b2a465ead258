"""The syntax tree of a regex. Each node carries its own text, in Rust's syntax."""

from collections.abc import Iterable
from typing import Literal

MAX_DEPTH = 240  # Rust's parser takes 250 levels, and the classes and outer anchors need a few of them.
SURROGATES = range(0xD800, 0xE000)


class Node:
    """A part of a regex. A node of the kind "class" matches exactly one character.

    `low` and `high` bound a repeat, and `negated` inverts a look-around.
    """

    def __init__(
        self,
        kind: Literal["class", "sequence", "choice", "repeat", "ahead", "behind"],
        text: str,
        children: tuple["Node", ...] = (),
        low: int = 0,
        high: int | None = None,
        negated: bool = False,
    ) -> None:
        self.kind, self.text, self.children = kind, text, children
        self.low, self.high, self.negated = low, high, negated
        self.looks_behind: bool = kind == "behind" or any(child.looks_behind for child in children)
        self.looks_around: bool = kind in ("ahead", "behind") or any(child.looks_around for child in children)
        self.zero_width: bool = kind in ("ahead", "behind") or (
            kind != "class" and all(child.zero_width for child in children)
        )
        self.depth: int = max((child.depth for child in children), default=0) + (2 if kind == "choice" else 1)
        if self.depth > MAX_DEPTH:
            raise ValueError(f"it is nested over {MAX_DEPTH} levels deep")

    @property
    def items(self) -> tuple["Node", ...]:
        """The nodes that match one after another."""
        return self.children if self.kind == "sequence" else (self,)


def sequence(nodes: Iterable[Node]) -> Node:
    items = tuple(item for node in nodes for item in node.items)
    return items[0] if len(items) == 1 else Node("sequence", "".join(item.text for item in items), items)


def choice(nodes: Iterable[Node]) -> Node:
    options = tuple(each for node in nodes for each in (node.children if node.kind == "choice" else [node]))
    text = f"(?:{'|'.join(option.text for option in options)})" if options else r"[^\s\S]"
    return options[0] if len(options) == 1 else Node("choice", text, options)


def repeat(node: Node, low: int, high: int | None) -> Node:
    if node.kind not in ("class", "choice"):
        node = Node("sequence", f"(?:{node.text})", node.items)
    return Node("repeat", f"{node.text}{{{low},{'' if high is None else high}}}", (node,), low, high)


def look(kind: Literal["ahead", "behind"], node: Node, negated: bool = False) -> Node:
    """Return a look-around. Rust has no syntax for it, so it has no text."""
    return Node(kind, "", (node,), negated=negated)


def escape(code: int) -> str:
    """Return the text that matches one code point, inside a class or outside."""
    if chr(code) in "\\.+*?()|[]{}^$&-~/":
        return f"\\{chr(code)}"
    return chr(code) if chr(code).isprintable() else f"\\U{code:08x}"


def span(first: int, last: int) -> str:
    """Return a range of code points for use in a class. It leaves out surrogates, which no text holds."""
    first = SURROGATES.stop if first in SURROGATES else first
    last = SURROGATES.start - 1 if last in SURROGATES else last
    return "" if first > last else escape(first) if first == last else f"{escape(first)}-{escape(last)}"


def character_class(members: str, negated: bool = False) -> Node:
    if not members:
        return ANY if negated else choice([])
    return Node("class", f"[{'^' if negated else ''}{members}]")


EMPTY = sequence([])
ANY = Node("class", "(?s:.)")
ANY_TEXT = repeat(ANY, 0, None)
# Anchors are look-arounds: no character comes before the start, and none after the end.
START, END = look("behind", ANY, negated=True), look("ahead", ANY, negated=True)
