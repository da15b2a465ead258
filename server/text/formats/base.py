"""What every format of tool calls provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from radixserve.server.text.chat import Tool
from radixserve.server.text.formats.reader import Reader, Step
from radixserve.server.text.grammar.lark import Lark, either

Tools = Mapping[str, Tool]  # by name


class CallFormat(ABC):
    signature: str  # a regex that finds the format in a chat template, or in its rendering of a call
    markers: tuple[str, ...]  # The parser sees these even where they are special tokens.
    separator = "\n"  # before a call, in a message

    @abstractmethod
    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        """A call, for templates that cannot write one."""

    @abstractmethod
    def read(self, reader: Reader, tools: Tools) -> Step[None]:
        """Reads to the end of the text. What is no call stays text."""

    @abstractmethod
    def calls_rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """One call or more, and nothing else."""

    @abstractmethod
    def free_rule(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """Any answer in which each call is a right one. With no `tools`, it has no call."""

    def constrained_rule(self, lark: Lark, answer: str, tools: Sequence[Tool], parallel: bool) -> str:
        """`answer`, or calls."""
        return either([answer, self.calls_rule(lark, tools, parallel)]) if tools else answer
