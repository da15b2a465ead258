"""The least time that a workload could take on this machine.

Each step costs the longer of its arithmetic and its memory traffic. A shared prefix is computed once, and
read once a step. First turns' prompts take one step, and later turns' ride evenly on the steps that decode.
"""

import json
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmark.workloads import Turn
from radixserve.models.description import AttentionConfig, MlpConfig, ModelConfig
from radixserve.ops.host import usable_cores

Peaks = dict[str, float]  # operations a second in each precision that the processor has, and "memory" bytes


def build_probe(folder: str, avx2: bool = False) -> Callable[[], Peaks]:
    target = ["-mavx2", "-mfma"] if avx2 else ["-march=native"]
    program, source = f"{folder}/peaks", Path(__file__).with_name("peaks.cpp")
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, "-std=c++20", "-O2", "-pthread", *target, source, "-o", program], check=True)
    return lambda: json.loads(subprocess.check_output([program, str(usable_cores())]))


@dataclass
class Costs:
    """A model's layers, summed. Matmuls are counted in weights, each two operations a row."""

    head: int
    dense: int = 0
    experts: int = 0  # all of them
    active_share: float = 0  # the share of experts that a token goes to
    pair: int = 0  # operations for a query and a key
    slot: int = 0  # bytes
    state: int = 0  # numbers

    @staticmethod
    def of(c: ModelConfig) -> "Costs | None":
        """None for what this estimate leaves out: windows, and quantized checkpoints."""
        costs = Costs(c.hidden * c.vocab)
        for block in c.blocks:
            attention, mlp = block.attention, block.mlp
            if c.quantization.method or (isinstance(attention, AttentionConfig) and attention.spec.window):
                return None
            if isinstance(attention, AttentionConfig):
                a = attention.spec
                costs.dense += c.hidden * a.head_dim * (a.num_heads * (2 + a.gated) + 2 * a.num_kv_heads)
                costs.pair += 4 * a.num_heads * a.head_dim
                costs.slot += 4 * a.num_kv_heads * a.head_dim
            else:
                d = attention
                costs.dense += c.hidden * (
                    2 * d.num_k_heads * d.key_dim + d.num_v_heads * (3 * d.value_dim + 2)
                )
                costs.state += d.num_v_heads * d.key_dim * d.value_dim
            if isinstance(mlp, MlpConfig):
                costs.dense += 3 * c.hidden * mlp.width
            else:
                costs.dense += c.hidden * (mlp.num_experts + 3 * (mlp.shared.width if mlp.shared else 0))
                costs.experts += 3 * c.hidden * mlp.expert.width * mlp.num_experts
                costs.active_share = mlp.top_k / mlp.num_experts
        return costs


# A token decays a state, recalls from it, updates it and reads it.
STATE_OPERATIONS = 7


@dataclass(frozen=True)
class Limit:
    costs: Costs
    peaks: Peaks
    int8: bool = False

    def step(self, sequences: int, tokens: float, pairs: float, slots: int) -> float:
        c, peaks = self.costs, self.peaks
        half = peaks.get("bfloat16", peaks["float32"])
        matmuls = 2 * (tokens * (c.dense + c.active_share * c.experts) + sequences * c.head)
        arithmetic = (
            matmuls / (peaks.get("int8", 2 * peaks["float32"]) if self.int8 else half)
            + pairs * c.pair / half
            + tokens * c.state * STATE_OPERATIONS / peaks["float32"]
        )
        weights = c.head + c.dense + c.experts * (1 - (1 - c.active_share) ** tokens)
        traffic = weights * (1 if self.int8 else 2) + slots * c.slot + sequences * c.state * 2 * 4
        return max(arithmetic, traffic / peaks["memory"])

    def seconds(
        self, conversations: list[list[Turn]], tokens: int, encode: Callable[[str], list[int]]
    ) -> float:
        """For conversations that ran together, and wrote `tokens` in each turn."""
        tree: dict[tuple[int, int], int] = {}
        total, count, written = 0.0, len(conversations), [range(0)] * len(conversations)
        for later, turns in enumerate(zip(*conversations, strict=True)):
            computed = pairs = lengths = 0
            read = set()
            for i, turn in enumerate(turns):
                prompt, node = encode(turn.prompt), -1
                for position, token in enumerate(prompt):
                    if (node, token) not in tree and position not in written[i]:
                        computed, pairs = computed + 1, pairs + position + 1
                    read.add(node := tree.setdefault((node, token), len(tree)))
                lengths += len(prompt)
                written[i] = range(len(prompt), len(prompt) + min(len(encode(turn.answer)), tokens - 1))
            for step in range(tokens):
                share, decoding = 1 / tokens if later else step == 0, count * (step > 0)
                attended = share * pairs + decoding * (lengths / count + step)
                total += self.step(count, share * computed + decoding, attended, len(read) + count * step)
        return total
