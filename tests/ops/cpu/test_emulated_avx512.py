"""Runs the AVX-512 kernels' source on a processor without them, so that it is tested everywhere."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from radixserve.ops.cpu import _core
from tests.ops.slow_builds import SlowBuild

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
BUILD = SlowBuild(HERE / "emulated_avx512.sha256", "emulate", ["setup.py", "ops/cpu", "tests/ops/cpu"])


@pytest.mark.skipif(
    "avx512_bf16" in _core.instruction_sets() or "avx2" not in _core.instruction_sets(),
    reason="only for processors that have AVX2 but not all of AVX-512",
)
def test_the_avx512_kernels_pass_with_emulated_intrinsics(tmp_path):
    BUILD.check(lambda: build_and_test(tmp_path))


def build_and_test(tmp_path):
    for name in ("radixserve", "ops/cpu/csrc"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))
    flags = f'"-O1", "-mavx2", "-mfma", "-Wno-psabi", "-include{HERE}/emulated_avx512.h"'
    script = re.sub(r'"-mavx512\w+", ', "", (ROOT / "setup.py").read_text()).replace('"-O3"', flags)
    script = script.replace('"-DLANES=8"', '"-DLANES=8", "-O0"')  # Other tests run the AVX2 build.
    (tmp_path / "setup.py").write_text(script)
    subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], cwd=tmp_path, check=True)

    tests = shutil.copytree(
        HERE, tmp_path / "kernel_tests", ignore=shutil.ignore_patterns(Path(__file__).name)
    )
    # In float32, avx512_bf16 runs the kernels of avx512.
    run = [sys.executable, "-m", "pytest", "-q", "-k", "avx512 and not (bf16 and float32)", tests]
    env = {**os.environ, "PYTHONPATH": f"{tmp_path}:{ROOT}"}  # this build first, and then the rigs
    result = subprocess.run(run, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        BUILD.record(lambda: build_and_test(Path(scratch)))
