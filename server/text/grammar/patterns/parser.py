"""Parses a pattern in the syntax of JavaScript, Python or Rust. No library reads all three."""

import itertools
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field

from radixserve.server.text.grammar.patterns import tree
from radixserve.server.text.grammar.patterns.tree import Node, choice, look, repeat, sequence
from radixserve.server.text.grammar.probes import schema_compiles

_HEX = "[0-9a-fA-F]"
_CHARACTER = (
    rf"\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
    rf"|\\[xuU]\{{{_HEX}+\}}|\\x{_HEX}{{2}}|\\u{_HEX}{{4}}|\\U{_HEX}{{8}}"
    r"|\\N\{[^}]*\}|\\c[a-zA-Z]|\\[0-7]{1,3}|\\[^dDwWsSpP]|[^\\]"
)
_NAMED_CLASS = r"\\[dDwWsS]|\\[pP](?:\{[^}]*\}|.?)"
_TOKEN = re.compile(
    r"(?P<comment>\(\?\#[^)]*\))"
    r"|(?P<back_reference>\\[1-9](?![0-7]{2})|\\[kg]|\(\?P=)"
    r"|(?P<atomic_group>\(\?>)"
    r"|(?P<conditional_group>\(\?\()"
    r"|(?P<recursion>\(\?(?:R\)|[0-9&]|P>))"
    r"|(?P<flags>\(\?(?P<on>[aimsuxRU]*)(?:-(?P<off>[imsuxRU]+))?[:)])"
    r"|(?P<open>\((?:\?(?:<?[=!]|P?<[\w$.\[\]]+>)|(?!\?)))"
    r"|(?P<repeat>(?:[*+?]|\{\s*(?P<low>[0-9]+|(?=,))\s*(?:,\s*(?P<high>[0-9]*)\s*)?\})\??)"
    r"|(?P<anchor>[$^]|\\[AZzbB])"
    rf"|(?P<named_class>{_NAMED_CLASS})"
    rf"|(?P<character>{_CHARACTER})"
    r"|\\",
    re.DOTALL,
)
_SPACE = re.compile(r"(?:\s|#.*)*")
# A "]" that opens a class is a member, as in Python, if another "]" closes the class. Otherwise the class is
# JavaScript's [] or [^].
_CLASS = re.compile(r"\[(\^?+)((?:(?<!\^)\]|\](?=(?:\\.|[^\[\]\\])*+\[?\]))?(?:\\.|[^\]\\])*+)\]", re.DOTALL)
_MEMBER = re.compile(rf"({_NAMED_CLASS})|({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
# A class as Rust delimits it, which may hold classes up to eight levels deep.
_RUST_CLASS = re.compile(r"\[\^?+\]?+(?:\\.|[^\[\]\\]|" * 8 + r"(?!)" + r")*+\]" * 8, re.DOTALL)
_CONTROLS = {"a": 7, "b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}
_ASCII_CLASSES = {"d": "0-9", "w": "0-9a-zA-Z_", "s": r" \t-\r"}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
MAX_COUNT = 2**32 - 1


@dataclass
class _Group:
    """A group whose closing parenthesis is still to come."""

    opening: str
    start: int
    flags: set[str]
    options: list[list[Node]] = field(default_factory=lambda: [[]])

    def close(self) -> Node:
        node = choice(map(_sequence, self.options))
        if self.opening in ("(?=", "(?!", "(?<=", "(?<!"):
            return look("behind" if "<" in self.opening else "ahead", node, negated="!" in self.opening)
        return node


class Parser:
    """Parses one pattern. `ascii_classes` names the classes that match only ASCII, such as d for digits.

    With `rust`, syntax that the languages read differently has Rust's meaning.
    """

    def __init__(self, pattern: str, ascii_classes: str, rust: bool) -> None:
        self._rust = rust
        self._pattern, self._ascii_classes, self._position = pattern, ascii_classes, 0
        self._groups = [_Group("", 0, set())]

    def parse(self) -> Node:
        """Return the pattern's tree. Raises ValueError, with the position of the fault."""
        while token := self._next_token():
            try:
                self._add(token)
            except ValueError as error:
                raise ValueError(f"{error} at position {token.start()}") from None
        if len(self._groups) > 1:
            raise ValueError(f"unclosed group at position {self._groups[-1].start}")
        return self._groups[0].close()

    @property
    def _flags(self) -> set[str]:
        return self._groups[-1].flags

    def _next_token(self) -> re.Match[str] | None:
        if "x" in self._flags:
            self._take(_SPACE)
        return self._take(_TOKEN)

    def _take(self, syntax: re.Pattern[str]) -> re.Match[str] | None:
        if found := syntax.match(self._pattern, self._position):
            self._position = found.end()
        return found

    def _add(self, token: re.Match[str]) -> None:
        kind, text, group = token.lastgroup, token[0], self._groups[-1]
        items = group.options[-1]
        if kind in ("back_reference", "atomic_group", "conditional_group", "recursion"):
            raise ValueError(f"unsupported {kind.replace('_', ' ')} {text}")
        if kind in ("open", "flags"):
            self._open(token)
        elif text == ")":
            if len(self._groups) == 1:
                raise ValueError("unopened group")
            self._groups[-2].options[-1].append(self._groups.pop().close())
        elif text == "|":
            group.options.append([])
        elif kind == "repeat":
            if not items:
                raise ValueError(f"nothing to repeat for {text}")
            if not self._rust and self._pattern.startswith("+", token.end()):
                raise ValueError(f"unsupported possessive quantifier {text}+")
            items.append(repeat(items.pop(), *_counts(token)))
        elif kind == "anchor":
            items.append(self._anchor(text))
        elif kind != "comment":
            node = self._atom(token)
            folded = "i" in self._flags and node.kind == "class"
            items.append(Node("class", f"(?i:{node.text})") if folded else node)

    def _open(self, token: re.Match[str]) -> None:
        """Open a group, or set flags for the rest of the current one. Rust's (?-u) is Python's (?a)."""
        on, off = token["on"] or "", token["off"] or ""
        flags = (self._flags | {*on, *("a" if "u" in off else "")}) - {*off, *("a" if "u" in on else "")}
        if token[0].endswith(")"):
            self._groups[-1].flags = flags
        elif len(self._groups) > tree.MAX_DEPTH:
            raise ValueError(f"it is nested over {tree.MAX_DEPTH} levels deep")
        else:
            self._groups.append(_Group(token[0], token.start(), flags))

    def _anchor(self, text: str) -> Node:
        if text in (r"\b", r"\B"):
            word = Node("class", self._named_class(r"\w"))
            return choice(
                sequence([look("behind", word, negated), look("ahead", word, negated == (text == r"\B"))])
                for negated in (False, True)
            )
        if text in "^$" and "m" in self._flags:
            return look("behind" if text == "^" else "ahead", Node("class", r"[^\n]"), negated=True)
        return tree.START if text in ("^", r"\A") else tree.END

    def _atom(self, token: re.Match[str]) -> Node:
        text = token[0]
        if text == ".":
            return (
                tree.ANY if "s" in self._flags else Node("class", r"[^\r\n]" if "R" in self._flags else ".")
            )
        if text == "[":
            self._position = token.start()
            return self._rust_class() or self._class()
        if token.lastgroup == "named_class":
            return Node("class", self._named_class(text))
        if text in ("(", "\\"):
            raise ValueError(f"unknown syntax {self._pattern[token.start() : token.start() + 3]}")
        if (code := _code_point(text)) in tree.SURROGATES:
            raise ValueError(f"surrogates must come in pairs, unlike \\u{code:04x}")
        return Node("class", tree.escape(code))

    def _class(self) -> Node:
        if not (found := self._take(_CLASS)):
            raise ValueError("unclosed character class")
        members = []
        for name, first, last in _MEMBER.findall(found[2]):
            if last and _code_point(first) > _code_point(last):
                raise ValueError(f"backward range {first}-{last} in the class")
            members.append(
                self._named_class(name) if name else tree.span(_code_point(first), _code_point(last or first))
            )
        return tree.character_class("".join(members), negated=bool(found[1]))

    def _rust_class(self) -> Node | None:
        """Take a class as Rust reads it, with nested and combined sets such as [a-z&&[^x]].

        JavaScript and Python read those brackets and operators as characters. Their reading stands unless the
        whole pattern is valid in Rust, or the class holds a POSIX class such as [:alpha:].
        """
        from llguidance import regex_to_lark

        found = _RUST_CLASS.match(self._pattern, self._position)
        if not (found and (self._rust or re.search(r".\[:\^?[a-z]+:\]", found[0]))):
            return None
        self._position = found.end()
        text = regex_to_lark(found[0], "dws" if "a" in self._flags else self._ascii_classes)
        return Node("class", f"(?x:{text})" if "x" in self._flags else text)

    def _named_class(self, text: str) -> str:
        letter = text[1].lower()
        if letter == "p" and not schema_compiles({"type": "string", "pattern": f"{text}?"}):
            raise ValueError(f"unknown Unicode property {text:.40}")
        if letter in ("dws" if "a" in self._flags else self._ascii_classes):
            return tree.character_class(_ASCII_CLASSES[letter], negated=text[1].isupper()).text
        return text


def _sequence(items: list[Node]) -> Node:
    """Join `items`, writing [a-z-]{1,63}(?<!-) as [a-z-]{0,62}(?!-)[a-z-].

    A look-behind makes the automaton unroll the repeat before it, and a lookahead does not.
    """
    for i, (run, check) in enumerate(itertools.pairwise(items)):
        if check.kind == "behind" and run.low and run.children[0].kind == check.children[0].kind == "class":
            items[i] = repeat(run.children[0], run.low - 1, run.high and run.high - 1)
            items[i + 1] = sequence([look("ahead", check.children[0], check.negated), run.children[0]])
    return sequence(items)


def _counts(token: re.Match[str]) -> tuple[int, int | None]:
    """Return a quantifier's bounds. A lazy quantifier matches the same texts as a greedy one."""
    if token[0][0] in _REPEATS:
        return _REPEATS[token[0][0]]
    low = int(token["low"] or 0)
    high = None if token["high"] == "" else int(token["high"] or low)
    if not low <= (low if high is None else high) <= MAX_COUNT:
        raise ValueError(f"invalid count {token[0]:.40}")
    return low, high


def _code_point(text: str) -> int:
    """Return the code point of a character, or of an escape."""
    letter, digits = text[1:2], text[2:].strip("{}")
    if not (letter.isascii() and letter.isalnum()):
        return ord(text[-1])
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        if "\\" in digits:
            return ord(bytes.fromhex(text.replace("\\u", "")).decode("utf-16-be"))
        if letter in "xuU":
            return ord(chr(int(digits, 16)))
        if letter == "N":
            return ord(unicodedata.lookup(digits))
        if letter == "c":
            return ord(digits) % 32
        return int(text[1:], 8) if letter.isdigit() else _CONTROLS[letter]
    raise ValueError(f"invalid escape {text:.40}")
