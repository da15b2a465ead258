"""GBNF, patterns and numbers: what llguidance then accepts, against independent matchers."""

import itertools
import json
import random
import re
from decimal import Decimal

import pytest

from radixserve.errors import RequestError
from radixserve.server.text.chat import Tool
from radixserve.server.text.params import SamplingParams
from radixserve.server.text.structured_output import GrammarBuilder
from tests.server.text.test_grammars import DIRECT, FORMATS


def build(**params):
    return GrammarBuilder({}).completion(SamplingParams(**params))


@pytest.fixture
def language(front):
    """Turns a constraint into a function that says whether a text fits it."""
    model = front("no tools")

    def compile_constraint(**params):
        start = model.compile(build(**params))

        def fits(text):
            matcher, tokens = start.deep_copy(), model.vocabulary.tokenize_str(text)
            return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

        return fits

    return compile_constraint


def texts(alphabet, longest):
    return ["".join(each) for n in range(longest + 1) for each in itertools.product(alphabet, repeat=n)]


def string(pattern, **more):
    return {"type": "string", "pattern": pattern, **more}


def dump(value):
    return json.dumps(value, ensure_ascii=False)


# A random grammar is drawn as its GBNF text together with its recogniser. Given the text, a start position,
# and the ends found so far for each rule and start, a recogniser returns the positions where a match can end.
ATOMS = {'"a"': "a", r'"\x61"': "a", r'"\u00e9"': "é", r'"\""': '"', r"[\x61\U000000e9]": "aé", "[^a]": 'é"'}
ATOMS |= {'[ -"&&]': '"', "[]": "", "[^]": 'aé"', ".": 'aé"', r"[\]\-a/[]": "a"}
REPEATS = {"*": (0, 9), "+": (1, 9), "?": (0, 1), "{2}": (2, 2), "{0}": (0, 0), "{ 1, 2 }": (1, 2)}
REPEATS |= {"{2,}": (2, 9), "{,2}": (0, 2)}
NAMES = ["root", "start", "a-b", "a_b", "aB", "1é"]


def draw_gbnf(draw, names, depth):
    kind = draw.choice(["atom", "atom", "empty", "name"] + ["repeat", "sequence", "choice"] * 2 * depth)
    if kind == "name" and names:
        name = draw.choice(names)
        return name, lambda text, i, known: known[name, i]
    if kind == "empty":
        return draw.choice(['""', "()", "(|)"]), lambda text, i, known: {i}
    if kind in ("atom", "name"):
        source, members = draw.choice(list(ATOMS.items()))
        return source, lambda text, i, known: {i + 1} if text[i:] and text[i] in members else set()
    (left, first), (right, second) = (draw_gbnf(draw, names, depth - 1) for _ in range(2))
    if kind == "sequence":
        return f"({left} {right})", lambda t, i, known: {
            k for j in first(t, i, known) for k in second(t, j, known)
        }
    if kind == "choice":
        return f"({left} # (why\n | {right})", lambda t, i, known: first(t, i, known) | second(t, i, known)
    suffix, (low, high) = draw.choice(list(REPEATS.items()))

    def repeated(text, i, known):
        reached = [{i}]
        for _ in range(high):
            reached.append({k for j in reached[-1] for k in first(text, j, known)})
        return set().union(*reached[low:])

    return draw.choice([left, f"({left})"]) + suffix, repeated


def recognises(rules, text):
    known, before = {(name, i): set() for name in rules for i in range(len(text) + 1)}, None
    while known != before:
        before, known = known, {(name, i): rules[name][1](text, i, known) for name, i in known}
    return len(text) in known["root", 0]


@pytest.mark.parametrize("recursive", [False, True])
def test_random_gbnf_matches_what_an_independent_recogniser_does(language, recursive):
    draw = random.Random(0)
    for _ in range(40):
        names = ["root", *draw.sample(NAMES[1:], 2)]
        # Terminals are greedy in a recursive grammar, so there each terminal is kept to one character.
        rules = {name: draw_gbnf(draw, names[i + 1 :], 3 - i) for i, name in enumerate(names)}
        if recursive:
            rules = {"root": draw_gbnf(draw, ["root"], 3)}
        grammar = "\n".join(f"{name} ::= {source}" for name, (source, _) in rules.items())
        fits = language(ebnf=grammar)
        for text in texts('aé"', 3):
            assert fits(text) == recognises(rules, text), (grammar, text)


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= "x" ([0-9]{1,3})?', "x123", "x1234"),
        ('root ::= | "a" |\nspare ::=', "", "b"),
        ('root ::= "a"\r\n  "b" # why\r\n', "ab", "a"),
        (r'root ::= "\ud83e\udd89\x00\'" [\u0000-\uffff]', "🦉\0'\ue000", "🦉\0'🦉"),
        ("root ::= " + '("a" ' * 300 + ")?" * 300, "a" * 300, "a" * 301),
        ('root ::= "a"' + "?" * 2000, "a", "aa"),
        ('root ::= "<" root ">" | ' + '("a" ' * 50 + ")?" * 50, "<aaa>", "<aaa"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_valid_gbnf_is_accepted(language, grammar, good, bad):
    fits = language(ebnf=grammar)
    assert fits(good) and not fits(bad)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ('"a" owl', "undefined rule at line 3, column 14: 'owl'"),
        ('("a" ("b")', "unclosed parenthesis at line 3, column 10"),
        ('"a")', "unexpected character at line 3, column 13"),
        ('"a', "unclosed string at line 3, column 10"),
        ("[a", "unclosed character class at line 3, column 10"),
        (r"[\d]", r"invalid escape \d at line 3, column 10"),
        (r'"\ud83e"', "pairs at line 3, column 10"),
        ("[z-a]", "backward range z-a at line 3, column 10"),
        ('"a" | *', "nothing to repeat at line 3, column 16"),
        ('"a"{3,2}', "in order, and at most 2,147,483,646 at line 3, column 13"),
        ('"a"' + "*" * 3000, "2,000 brackets and repeats of repeats at line 3"),
    ],
    ids=lambda value: value[:20],
)
def test_a_gbnf_error_points_into_the_users_text(body, error):
    with pytest.raises(RequestError, match=re.escape(error)):
        build(ebnf=f"# A comment\n\nroot ::= {body}")


def draw_pattern(draw, depth):
    """A pattern for Python's re. Its $ would also match before a final newline, so \\Z stands in for it."""
    if not depth:
        atoms = ["a", "B", r"\ ", r"\012", ".", "[^a]", r"[\w-]", r"\S", r"\N{LATIN SMALL LETTER A}", "[]a]"]
        return draw.choice(atoms * 2 + ["^", r"\Z", r"\b", "(?m:^)", "(?m:$)", "(?<=a)", "(?<![aB].)"])
    left, right = draw_pattern(draw, depth - 1), draw_pattern(draw, draw.randrange(depth))
    forms = [
        "@#",
        "@#",
        "@#",
        "(@|#)",
        "(?:@)*#",
        "(?:@)+?",
        "(@){,2}",
        "(?=@)#",
        "(?!@)#",
        "(?i:@)#",
        "(?s:@)",
    ]
    return draw.choice(forms).replace("@", left).replace("#", right)


def test_random_patterns_match_what_pythons_re_does(language):
    draw, samples = random.Random(0), [*texts("aB \n", 3), "b", "Ab", "aaaa", "aBaB"]
    for _ in range(80):
        pattern = draw_pattern(draw, 3)
        whole = language(regex=pattern)
        anywhere = language(json_schema={**string(pattern), "type": ["string", "null"]})
        for text in samples:
            assert whole(text) == bool(re.fullmatch(pattern, text)), (pattern, text)
            assert anywhere(dump(text)) == bool(re.search(pattern, text)), (pattern, text)


PASSWORD = r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[@$!%*?&])(?!.*\s).{8,64}$"


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (PASSWORD, "owl4Hoot!", "owl4hoot!"),
        (PASSWORD[1:], "owl4Hoot!", "o4H!"),
        (r"^(?!-)[a-z0-9-]{1,63}(?<!-)(\.(?!-)[a-z0-9-]{1,63}(?<!-))*$", "a-b.c", "a-.c"),
        (r"^(?=.{1,63}$)([a-z]+\.)+[a-z]{2,}$", "a.bc", "a." * 31 + "bc"),
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", "-1.5", "-."),
        (r"^(?<year>\d{4})\/(?P<month>\d\d)(?#why)\Z", "2026/01", "2026/1"),
        (r"^\ud83e\udd89\u{1F989}\cJ\0[\b]\<\é$", "🦉🦉\n\0\b<é", "🦉"),
        (r"^[^][\w-.][[]{a}x{$", "\n-[{a}x{", "\n+[{a}x{"),
        (r"(?ix) ^ \b owl \B s $ # why", "OWLS", "owl s"),
        (r"(?a)^\w\s$", "a ", "a\xa0"),
        (r"^(?!\p{Lu})[[:alpha:]]\p{L}$", "aé", "Aé"),
        # These are valid in Rust, whose reading stands.
        (r"^[a-z&&[^x]][[:digit:]]$", "a1", "x1"),
        (r"^a*+a$", "aa", "b"),
    ],
)
def test_patterns_work_as_javascript_python_and_rust_write_them(language, front, pattern, good, bad):
    whole, value = language(regex=pattern), language(json_schema=string(pattern))
    assert whole(good) and not whole(bad) and value(dump(good)) and not value(dump(bad))
    model, tools = front("qwen3_coder"), [Tool(name="f", parameters={"properties": {"a": string(pattern)}})]
    for text in (good, bad):
        call = model.tokenizer.template.call_format.write("f", {"a": text})
        assert model.allows(call, tools=tools, tool_choice="required", **DIRECT) == (text == good)


@pytest.mark.parametrize("name", FORMATS)
def test_a_strict_tool_holds_its_arguments_to_converted_patterns_and_steps(front, name):
    keys = {
        "type": "object",
        "patternProperties": {"^(?!x)": {"type": "integer"}},
        "additionalProperties": False,
    }
    price = {"anyOf": [{"type": "number", "multipleOf": 0.07}, {"type": "null"}]}
    schema = {
        "properties": {"a": {"$ref": "#/$defs/a"}, "b": keys, "c": price},
        "$defs": {"a": string(PASSWORD)},
    }
    model, good = front(name), {"a": "owl4Hoot!", "b": {"yx": 1}, "c": 0.21}
    fields = {"tools": [Tool(name="f", parameters=schema, strict=True)], "tool_choice": "required", **DIRECT}
    for change in [{}, {"a": "owl4hoot!"}, {"b": {"xy": 1}}, {"c": 0.22}]:
        assert model.allows(model.tokenizer.template.call_format.write("f", good | change), **fields) != bool(
            change
        )


@pytest.mark.parametrize(
    ("pattern", "error"),
    [
        (r"(a)\1", r"back reference \1 at position 3"),
        (r"(?P<a>a)(?P=a)", "back reference (?P= at position 8"),
        (r"(?>a)", "atomic group (?> at position 0"),
        (r"(?=a)a*+", "possessive quantifier *+ at position 6"),
        (r"(a)?(?(1)b)", "conditional group (?( at position 4"),
        (r"a(?1)", "recursion (?1 at position 1"),
        (r"a\q", r"invalid escape \q at position 1"),
        (r"\p{Owl}", r"unknown Unicode property \p{Owl} at position 0"),
        (r"a(b", "unclosed group at position 1"),
        (r".*(?=.*a.{30}$).*(?<!b.{30})", "too complex"),
    ],
)
def test_a_pattern_that_cannot_work_is_refused_by_its_construct(front, pattern, error):
    with pytest.raises(RequestError, match=re.escape(error)):
        build(regex=pattern)
    with pytest.raises(RequestError, match=r"tools\.0\.parameters.*in the pattern.*" + re.escape(error)):
        front("qwen").start(
            tools=[Tool(name="f", parameters={"properties": {"a": string(pattern)}}, strict=True)]
        )


def test_only_a_pattern_that_needs_converting_is_limited_in_length():
    assert build(regex="a" * 9000)
    with pytest.raises(RequestError, match="8,192 characters"):
        build(regex=r"\b" * 4500)


def test_a_pattern_that_cannot_work_is_ignored_where_it_is_optional_or_unused(language):
    assert language(json_schema=string(r"(a)\1"))('"b"')
    assert language(json_schema={"type": "null", "$defs": {"spare": string("(")}})("null")


def test_a_pattern_that_llguidance_gives_up_on_is_refused_only_when_strict(language, front):
    schema = string(r"^(?=.{1,253}$)([a-z]+\.)+[a-z]{2,}$")
    assert language(json_schema=schema)('"a.bc"')
    with pytest.raises(RequestError, match=r"the pattern '\^\(\?=.* is too complex"):
        front("qwen").start(tools=[Tool(name="f", parameters={"properties": {"a": schema}}, strict=True)])


def test_the_patterns_of_one_request_share_a_bound_on_their_work(front):
    schemas = [{"properties": {"a": string(rf"^.(?!a).{{0,200}}(?=b{{{i}}})")}} for i in range(1, 200)]
    with pytest.raises(RequestError, match="too many patterns"):
        front("qwen").start(
            tools=[Tool(name=f"f{i}", parameters=s, strict=True) for i, s in enumerate(schemas)]
        )


def test_random_steps_match_what_decimal_arithmetic_does(language):
    draw = random.Random(0)
    steps = [Decimal(draw.randrange(1, 200)).scaleb(-draw.randint(1, 4)) for _ in range(40)]
    for step in [Decimal("0.07"), Decimal("0.53"), Decimal("0.01"), *steps]:
        unit, low = Decimal(1).scaleb(step.as_tuple().exponent), draw.randint(-30, 30)
        bounded = {"minimum": float(low * step), "maximum": float(low * step)}
        for bounds in ({}, bounded):
            fits = language(json_schema={"type": ["number", "null"], "multipleOf": float(step), **bounds})
            assert fits("null")
            for value in (
                k * step + off for k in (low - 1, low, low + 1, 10**6) for off in (0, unit, unit / 10)
            ):
                valid = value % step == 0 and (not bounds or value == low * step)
                # llguidance may insist on a number's trailing zeros, or on their absence.
                assert (fits(f"{value:f}") or fits(f"{value.normalize():f}")) == valid, (step, bounds, value)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"multipleOf": 0.01, "enum": [0.07, 0.075, 0.29]}, "0.07", "0.075"),
        ({"type": "integer", "multipleOf": 0.53}, "5353", "54"),
        ({"type": "number", "multipleOf": 1e-12}, "0.000000000003", "0.0000000000035"),
        ({"type": "number", "multipleOf": 1e10, "minimum": 0, "maximum": 1e12}, "30000000000", "3000000000"),
        ({"type": "integer", "multipleOf": 2**31}, str(3 * 2**31), "1024"),
        ({"type": "number", "minimum": 5e-324}, "0.001", "0"),
        ({"type": "number", "minimum": -5e-324, "maximum": 5e-324}, "0", "0.001"),
        ({"type": "string", "minLength": 2.0, "maxLength": 2**53 - 1}, '"ab"', '"a"'),
        ({"type": "array", "maxItems": 1.0}, "[1]", "[1,2]"),
    ],
)
def test_floats_in_a_schema_mean_what_their_digits_say(language, schema, good, bad):
    fits = language(json_schema=schema)
    assert fits(good) and not fits(bad)


@pytest.mark.parametrize(
    ("step", "error"), [(1 / 3, "too many digits"), (5e-324, "too many"), (1e300, "at most")]
)
def test_a_step_that_cannot_be_enforced_is_refused_by_name(step, error):
    with pytest.raises(RequestError, match=f"multipleOf.*{error}"):
        build(json_schema={"type": "number", "multipleOf": step})
