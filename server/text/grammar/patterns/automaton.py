"""Rewrites a regex with look-around as one without, by way of a finite automaton.

llguidance can negate a Lark terminal, but not a pattern in a JSON schema, so the result uses no negation.
"""

import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import regex  # type: ignore[import-untyped]

from radixserve.server.text.grammar.patterns import tree
from radixserve.server.text.grammar.patterns.tree import ANY_TEXT, EMPTY, Node, choice, repeat, sequence

MAX_STEPS = 50_000
CLASS_STEPS = 500  # the cost of finding a class's members, which takes a scan of all code points


class Thread(NamedTuple):
    """One way to go on: the rest of the text must match `items`, and meet each of `conditions`.

    A condition is an open lookahead. It holds if one of its threads matches, or, if negated, if none does.
    """

    items: tuple[Node, ...]
    conditions: frozenset[tuple[bool, frozenset["Thread"]]] = frozenset()


# For each look-behind, the threads that follow its matches in the text so far.
Past = tuple[frozenset[Thread], ...]
# A symbol stands for all the characters that are in exactly these classes. None is the end of the text.
Symbol = frozenset[str] | None
Spans = tuple[tuple[int, int], ...]  # ranges of code points, each without its end
MATCHED = Thread((ANY_TEXT,))
FIRST, LAST = 0, 1  # the numbers of two extra states, before the start and after each accepting state


class Budget:
    """Counts the work on one pattern, because an automaton can grow exponentially."""

    def __init__(self) -> None:
        self.steps = 0

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise ValueError("its look-around, word boundaries or inner anchors are too complex. Use fewer")


class Automaton:
    """The nondeterministic automaton of one tree."""

    def __init__(self, root: Node, budget: Budget) -> None:
        self._root, self._spend = root, budget.spend
        self._behinds = list(dict.fromkeys(node for node in _walk(root) if node.kind == "behind"))
        self._alphabet: dict[frozenset[str], Spans] = {}
        self._outgoing: defaultdict[int, dict[int, Node]] = defaultdict(dict)
        self._incoming: defaultdict[int, dict[int, Node]] = defaultdict(dict)
        # Nodes compare by identity, so equal repeats must be one object.
        self._repeat = functools.cache(repeat)
        self._expand = functools.cache(self._expand_threads)
        self._step = functools.cache(self._step_threads)

    def without_lookaround(self) -> Node:
        """Build the automaton, and then remove its states one by one until a single edge is left."""
        classes = {node.text for node in (tree.ANY, *_walk(self._root)) if node.kind == "class"}
        self._spend(sum(CLASS_STEPS // (10 if len(text) <= 2 else 1) for text in classes))
        self._alphabet = _alphabet(classes)
        past = tuple(frozenset([Thread((ANY_TEXT, *node.children))]) for node in self._behinds)
        states = [(Thread(self._root.items), past)]
        numbers = {states[0]: LAST + 1}
        self._link(FIRST, LAST + 1, EMPTY)
        for state in states:
            for target, label in self._edges(*state):
                if target and target not in numbers:
                    numbers[target] = LAST + 1 + len(states)
                    states.append(target)
                self._link(numbers[state], numbers[target] if target else LAST, label)
        sizes = {number: self._size_of_removal(number) for number in numbers.values()}
        while sizes:
            self._spend(len(sizes) // 50)
            del sizes[number := min(sizes, key=sizes.__getitem__)]
            sizes.update(
                {each: self._size_of_removal(each) for each in self._remove(number) if each in sizes}
            )
        return self._outgoing[FIRST].get(LAST, choice([]))

    def _edges(self, thread: Thread, past: Past) -> Iterator[tuple[tuple[Thread, Past] | None, Node]]:
        """Yield each edge of a state, with its label. An edge to None accepts."""
        items, conditions = thread
        # Where no look-around can see it, a part of the regex is copied whole, so its repeats stay short.
        if not (conditions or any(item.looks_around for item in items)):
            yield None, sequence(items)
            return
        if not (conditions or items[0].looks_around or any(item.looks_behind for item in items)):
            yield (Thread(items[1:]), past), items[0]
            return
        if self._step(frozenset([thread]), None, past):
            yield None, EMPTY
        targets = defaultdict(list)
        for symbol, spans in self._alphabet.items():
            later = tuple(frozenset(self._step(threads, symbol, past)) for threads in past)
            for each in self._step(frozenset([thread]), symbol, past):
                needs_past = each.conditions or any(item.looks_behind for item in each.items)
                targets[each, later if needs_past else ()].append(spans)
        for target, parts in targets.items():
            self._spend(sum(map(len, parts)) // 20)
            yield target, _character_class(tuple(parts))

    def _step_threads(self, threads: frozenset[Thread], symbol: Symbol, past: Past) -> list[Thread]:
        """Return the threads that go on after `symbol`. At the end of the text, a match gives MATCHED."""
        found = []
        for items, conditions in self._expand(threads, past):
            self._spend(1 + len(conditions))
            if not (items and items[0].text in symbol if symbol is not None else not items):
                continue
            stepped = {(negated, frozenset(self._step(inner, symbol, past))) for negated, inner in conditions}
            decided = {(negated, inner) for negated, inner in stepped if not inner or MATCHED in inner}
            if all(negated != bool(inner) for negated, inner in decided):
                found.append(MATCHED if symbol is None else Thread(items[1:], frozenset(stepped - decided)))
        return list(dict.fromkeys(found))

    def _expand_threads(self, threads: frozenset[Thread], past: Past) -> list[Thread]:
        """Return the threads that `threads` reach without reading, each at a class or out of items."""
        found, pending, seen = [], list(threads), set()
        while pending:
            items, conditions = thread = pending.pop()
            self._spend(1 + len(items) // 20)
            if thread in seen:
                continue
            seen.add(thread)
            if not items or items[0].kind == "class":
                found.append(thread)
            elif items[0].kind in ("ahead", "behind"):
                pending.append(Thread(items[1:], conditions | {self._condition(items[0], past)}))
            else:
                pending += [Thread(way + items[1:], conditions) for way in self._ways(items[0])]
        return found

    def _ways(self, node: Node) -> list[tuple[Node, ...]]:
        """Return the sequences that a sequence, a choice or a repeat can stand for."""
        if node.kind != "repeat":
            return [node.children] if node.kind == "sequence" else [each.items for each in node.children]
        low, high = max(node.low - 1, 0), node.high and node.high - 1
        rest = node if (low, high) == (node.low, node.high) else self._repeat(node.children[0], low, high)
        return [()] * (node.low == 0) + [(*node.children, rest)] * (node.high != 0)

    def _condition(self, node: Node, past: Past) -> tuple[bool, frozenset[Thread]]:
        if node.kind == "ahead":
            return node.negated, frozenset([Thread((*node.children, ANY_TEXT))])
        # A look-behind matches if one of its threads ends here, and that thread's own lookaheads hold.
        threads = self._expand(past[self._behinds.index(node)], past)
        return node.negated, frozenset(
            Thread((ANY_TEXT,), each.conditions) for each in threads if not each.items
        )

    def _link(self, source: int, target: int, label: Node) -> None:
        if target in self._outgoing[source]:
            label = choice([self._outgoing[source][target], label])
        self._spend(2 + len(label.text) // 100)
        self._outgoing[source][target] = self._incoming[target][source] = label

    def _size_of_removal(self, state: int) -> int:
        """Estimate the text on the edges that would replace `state`, so that cheap states can go first."""
        before, after = self._incoming[state].values(), self._outgoing[state].values()
        self._spend((len(before) + len(after)) // 5)
        return len(after) * sum(len(each.text) for each in before) + len(before) * sum(
            len(each.text) for each in after
        )

    def _remove(self, state: int) -> list[int]:
        """Replace each path through `state` with an edge, and return the states that it was linked to."""
        before, after = self._incoming.pop(state), self._outgoing.pop(state)
        before.pop(state, None)
        loop = repeat(after.pop(state), 0, None) if state in after else EMPTY
        for source in before:
            del self._outgoing[source][state]
        for target in after:
            del self._incoming[target][state]
        for source, target in itertools.product(before, after):
            self._link(source, target, sequence([before[source], loop, after[target]]))
        return [*before, *after]


def _walk(node: Node) -> Iterator[Node]:
    yield node
    for child in node.children:
        yield from _walk(child)


def _alphabet(classes: set[str]) -> dict[frozenset[str], Spans]:
    """Group all code points by the classes that they are in."""
    changes: defaultdict[int, set[str]] = defaultdict(set, {0: set(), sys.maxunicode + 1: set()})
    for text in classes:
        for edge in itertools.chain.from_iterable(_members(text)):
            changes[edge].add(text)
    symbol: frozenset[str] = frozenset()
    symbols = defaultdict(list)
    for start, stop in itertools.pairwise(sorted(changes)):
        symbol ^= changes[start]
        symbols[symbol].append((start, stop))
    return {symbol: tuple(spans) for symbol, spans in symbols.items()}


@functools.lru_cache(maxsize=1024)
def _members(text: str) -> Spans:
    """Return the code points of a class. Unlike `re`, `regex` knows Unicode properties and nested sets."""
    try:
        return tuple(run.span() for run in regex.finditer(f"(?V1-f){text}+", _all_characters()))
    except regex.error as error:
        raise ValueError(f"the class {text:.40} is not supported beside look-around") from error


@functools.cache
def _all_characters() -> str:
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def _character_class(parts: tuple[Spans, ...]) -> Node:
    """Return the class with the code points of all of `parts`, joining the ranges that touch."""
    starts, stops = map(set, zip(*itertools.chain(*parts), strict=True))
    spans = zip(sorted(starts - stops), sorted(stops - starts), strict=True)
    return tree.character_class("".join(tree.span(start, stop - 1) for start, stop in spans))
