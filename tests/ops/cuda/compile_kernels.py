"""Compiles each kernel as the CUDA back end launches it, with no GPU, and prints what it needs as JSON.

It is a process of its own, since Triton chooses between compiling and interpreting as it is imported.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmark.shapes import SHAPES
from radixserve.ops import cuda
from radixserve.ops.cuda.device import Interpreter
from radixserve.ops.specs import Heads, Norm, Packed
from tests.ops.rigs import Layer, batch_of, sampling

target, compiled, run = GPUTarget("cuda", int(sys.argv[1]), 32), {}, triton.JITFunction.run


def compile_only(function, *args, warmup, **kwargs):
    kernel = run(function, *args, warmup=True, **kwargs)
    compiled[kernel.hash] = kernel


def attention(heads, dtype=torch.bfloat16):
    layer = Layer(cuda.CudaOps(dtype, "triton", graphs=False), heads, slots=300)
    layer.qkv = layer.qkv.to(dtype).repeat(1, 1 + heads.gated)
    layer.run([(range(300), 0)])


def model(shape):
    ops, batch = cuda.CudaOps(torch.bfloat16, "triton", graphs=False), batch_of([(range(2), 0)])
    hidden, wide, vocab = shape["hidden_size"], shape["intermediate_size"], shape["vocab_size"]
    heads = Heads(shape["num_attention_heads"], shape["num_key_value_heads"], shape["head_dim"])
    norm = Norm(torch.ones(hidden), 1e-6)

    def linear(rows, inputs, outputs, gated=False, norm=None):
        weight = torch.empty(1, 1, dtype=ops.dtype).expand(outputs * (1 + gated), inputs)
        x, residual = (torch.zeros(rows, width, dtype=ops.dtype) for width in (inputs, outputs))
        return ops.linear(
            x, Packed(weight, None, inputs, outputs, gated), norm=norm, residual=None if norm else residual
        )

    linear(0, hidden, wide, True, norm)
    linear(1, hidden, wide, True, norm)
    linear(1, wide, hidden)
    ops.sample(linear(1, hidden, vocab, norm=norm), sampling(np.zeros(1)))
    ops.embed(ops.pack(torch.empty(2, hidden)), batch)
    attention(heads)


def needs(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled": stack,
        "tensor_cores": "mma" in ptx,
        "prefetches": "cp.async" in ptx,
    }


gpu = Interpreter()
gpu.shared_bytes = int(sys.argv[2])
triton.JITFunction.run, cuda.Gpu = compile_only, lambda: gpu
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
)
for shape in SHAPES.values():
    model(shape)
attention(Heads(64, 8, 64, window=128))  # gpt-oss
attention(Heads(16, 2, 256, gated=True))  # Qwen3-Next
attention(Heads(32, 8, 128), torch.float32)
print(json.dumps([needs(kernel) for kernel in compiled.values()]))
