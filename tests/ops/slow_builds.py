"""Builds for absent hardware take minutes, so each is skipped while its inputs are those that last passed."""

import hashlib
import warnings
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


class SlowBuild:
    """`inputs` are files and folders of the repository, and `tools` names the versions of the compilers."""

    def __init__(self, record, target, inputs, tools=""):
        self._record, self._target, self._inputs, self._tools = record, target, inputs, tools

    def check(self, build_and_test):
        if self._record.read_text().strip() == self._digest():
            pytest.skip(f"these sources have passed already, as {self._record.name} records")
        build_and_test()
        warnings.warn(f"Run `make {self._target}` to record this pass for later runs.", stacklevel=1)

    def record(self, build_and_test):
        tested = self._digest()
        build_and_test()
        self._record.write_text(f"{tested}\n")

    def _digest(self):
        files = [file for name in self._inputs for file in (ROOT / name, *(ROOT / name).rglob("*"))]
        hasher = hashlib.sha256(self._tools.encode())
        for file in sorted(file for file in files if file.suffix in (".py", ".h", ".cpp")):
            hasher.update(b"%b\0%b\0" % (bytes(file.relative_to(ROOT)), file.read_bytes()))
        return hasher.hexdigest()
