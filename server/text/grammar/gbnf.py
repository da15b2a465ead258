"""Converts a user's `ebnf` grammar, in GBNF or Lark, to the Lark that llguidance accepts."""

import functools
import re

# llguidance recurses through rules and brackets. A few thousand levels overflow its stack, which kills the
# process.
MAX_RULES = 1000
MAX_BRACKETS = 2000

_LEXEME = re.compile(r'"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?|#.*')
_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
_ROOT = re.compile(r"^[ \t]*root(?=[ \t]*::=)", re.MULTILINE)


@functools.lru_cache(maxsize=64)
def to_lark(grammar: str) -> str:
    """Return the grammar in Lark. Raises ValueError if it is too large or cannot be converted."""
    if max(grammar.count("::="), len(re.findall(r"^[^:|\n]*:", grammar, re.MULTILINE))) > MAX_RULES:
        raise ValueError(f"it has over {MAX_RULES:,} rules")
    if grammar.count("(") + grammar.count("[") > MAX_BRACKETS:
        raise ValueError(f"it has over {MAX_BRACKETS:,} opening brackets")
    if _ROOT.search(grammar):
        return _from_gbnf(grammar)
    if not re.search(r"^[ \t]*start[ \t]*:", grammar, re.MULTILINE):
        raise ValueError("it needs a rule named root (GBNF) or start (Lark)")
    if "%json" in grammar or "%lark" in grammar:  # Their contents would bypass our limits.
        raise ValueError("it cannot hold %json or %lark. Give a schema as json_schema")
    return grammar


def _from_gbnf(grammar: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    lines = [line for line in _LEXEME.sub(_clean_lexeme, grammar).split("\n") if line.strip()]
    joined = re.sub(r"\n[ \t]*\|", " |", "\n".join(line.rstrip() for line in lines))
    try:
        # The converter turns a rule without recursion into one regex, unless the rule is the root. So the
        # root gets another name. One regex matches exactly, whereas a greedy lexer would let `[a-z]+`
        # swallow an "ing" that must follow it.
        return gbnf_to_lark(_ROOT.sub("root ::= whole-answer\nwhole-answer", joined, count=1))
    except Exception as error:  # The converter raises plain Exception, among others.
        raise ValueError(str(error)) from error


def _clean_lexeme(lexeme: re.Match[str]) -> str:
    """Drop a comment, or rewrite the numeric escapes in a literal, which the converter would garble."""

    def character(escape: re.Match[str]) -> str:
        if len(escape[0]) == 2:
            return escape[0]
        code = int(escape[0][2:], 16)
        return f"\\x{code:02x}" if code < 0x80 else chr(min(code, 0x10FFFF))

    return "" if lexeme[0].startswith("#") else _ESCAPE.sub(character, lexeme[0])
