"""Brings a user's GBNF or Lark to the Lark that llguidance takes."""

import functools
import re

# llguidance recurses through both, and a few thousand levels overflow its stack, which ends the process.
MAX_RULES = 1000
MAX_BRACKETS = 2000

_LEXEME = re.compile(r'"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?|#.*')
_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
_ROOT = re.compile(r"^[ \t]*root(?=[ \t]*::=)", re.MULTILINE)


@functools.lru_cache(maxsize=64)
def to_lark(grammar: str) -> str:
    """Raises ValueError."""
    if max(grammar.count("::="), len(re.findall(r"^[^:|\n]*:", grammar, re.MULTILINE))) > MAX_RULES:
        raise ValueError(f"it has over {MAX_RULES:,} rules")
    if grammar.count("(") + grammar.count("[") > MAX_BRACKETS:
        raise ValueError(f"it has over {MAX_BRACKETS:,} opening brackets")
    if _ROOT.search(grammar):
        return _from_gbnf(grammar)
    if not re.search(r"^[ \t]*start[ \t]*:", grammar, re.MULTILINE):
        raise ValueError("it needs a rule named root (GBNF) or start (Lark)")
    if "%json" in grammar or "%lark" in grammar:  # What is in them would escape our limits.
        raise ValueError("it cannot hold %json or %lark. Give a schema as json_schema")
    return grammar


def _from_gbnf(grammar: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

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
