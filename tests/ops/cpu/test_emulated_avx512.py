"""Runs the AVX-512 kernels' source on a processor without them, so that it is tested everywhere.

The build takes minutes, so the test is skipped while its inputs are those that last passed. After a change
to them, run `make emulate` and commit emulated_avx512.sha256. Until then, every test run does the build.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pytest

from radixserve.ops.cpu import _core

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
LAST_PASS = HERE / "emulated_avx512.sha256"


def digest():
    """The hash of the CPU back end, its build script and its tests."""
    files = [ROOT / "setup.py", *(ROOT / "ops/cpu").rglob("*"), *HERE.rglob("*")]
    hasher = hashlib.sha256()
    for file in sorted(file for file in files if file.suffix in (".py", ".h", ".cpp")):
        hasher.update(b"%b\0%b\0" % (bytes(file.relative_to(ROOT)), file.read_bytes()))
    return hasher.hexdigest()


@pytest.mark.skipif(
    "avx512_bf16" in _core.instruction_sets() or "avx2" not in _core.instruction_sets(),
    reason="only for processors that have AVX2 but not all of AVX-512",
)
def test_the_avx512_kernels_pass_with_emulated_intrinsics(tmp_path):
    if LAST_PASS.read_text().strip() == digest():
        pytest.skip(f"these sources have passed already, as {LAST_PASS.name} records")
    build_and_test(tmp_path)
    warnings.warn("Run `make emulate` to record this pass, and later runs will skip the build.", stacklevel=1)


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
    tested = digest()
    with tempfile.TemporaryDirectory() as scratch:
        build_and_test(Path(scratch))
    LAST_PASS.write_text(f"{tested}\n")
