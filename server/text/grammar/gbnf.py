"""Brings a user's GBNF or Lark to the Lark that llguidance takes."""

import functools
import re

MAX_RULES = 1000  # llguidance's converter is quadratic in them.

_LEXEME = re.compile(r'"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?|#.*')
_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
_ROOT = re.compile(r"^[ \t]*root(?=[ \t]*::=)", re.MULTILINE)


@functools.lru_cache(maxsize=64)
def to_lark(grammar: str) -> str:
    """Raises ValueError."""
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if not _ROOT.search(grammar):
        if not re.search(r"^[ \t]*start[ \t]*:", grammar, re.MULTILINE):
            raise ValueError("it needs a rule named root (GBNF) or start (Lark)")
        return grammar
    if grammar.count("::=") > MAX_RULES:
        raise ValueError(f"it has over {MAX_RULES:,} rules")
    lines = [line for line in _LEXEME.sub(_plain, grammar).split("\n") if line.strip()]
    joined = re.sub(r"\n[ \t]*\|", " |", "\n".join(line.rstrip() for line in lines))
    try:
        # Under another name, a root without recursion becomes one regex. That is exact, where a greedy
        # lexer would let `[a-z]+` swallow an "ing" that must follow it.
        return gbnf_to_lark(_ROOT.sub("root ::= whole-answer\nwhole-answer", joined, count=1))
    except Exception as error:  # It raises plain Exception, among others.
        raise ValueError(str(error)) from error


def _plain(lexeme: re.Match[str]) -> str:
    """Drops a comment, and rewrites the numeric escapes that the converter garbles."""

    def character(escape: re.Match[str]) -> str:
        if len(escape[0]) == 2:
            return escape[0]
        code = int(escape[0][2:], 16)
        return f"\\x{code:02x}" if code < 0x80 else chr(min(code, 0x10FFFF))

    return "" if lexeme[0].startswith("#") else _ESCAPE.sub(character, lexeme[0])
