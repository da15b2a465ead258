"""The compiler finds what the interpreter cannot: wrong types, too much shared memory, lost speed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("capability", "shared_bytes"), [(90, 227 << 10), (89, 99 << 10)], ids=["H100", "L4"]
)
def test_every_kernel_compiles_at_real_shapes(capability, shared_bytes):
    command = [sys.executable, "-m", "tests.ops.cuda.compile_kernels", str(capability), str(shared_bytes)]
    env = os.environ | {"TRITON_INTERPRET": "0"}
    kernels = json.loads(subprocess.check_output(command, cwd=ROOT, env=env))

    source = "".join(file.read_text() for file in (ROOT / "ops/cuda/kernels").glob("*.py"))
    assert {kernel["name"] for kernel in kernels} == set(re.findall(r"^ +(_\w+)\[", source, re.MULTILINE))
    for kernel in kernels:
        assert kernel["shared"] <= shared_bytes and kernel["spilled"] <= 64, kernel
    *bfloat16, _float32 = (kernel for kernel in kernels if kernel["name"] == "_attend")
    assert all(kernel["tensor_cores"] and kernel["prefetches"] for kernel in bfloat16)
