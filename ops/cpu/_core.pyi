# Buffers are passed as addresses, 0 for none. csrc/core.h describes each argument.

from typing import TypeAlias

PAGE_SLOTS: int
STEP_WORDS: int
HEAD_ALIGN: int
MAX_HEAD_DIM: int

_Matrix: TypeAlias = tuple[int, int, int, bool]
_Norm: TypeAlias = tuple[int, float]

def instruction_sets() -> list[str]: ...

class Core:
    panel_columns: int
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...

class Input:
    size: int
    def bind(self, data: int, size: int, /) -> None: ...

# fmt: off
class Program:
    def __init__(self, core: Core, /) -> None: ...
    def run(self) -> None: ...
    def embed(self, token_ids: Input, table: _Matrix, out: int, /) -> None: ...
    def rotary(self, positions: Input, frequencies: int, pairs: int, out: int, /) -> None: ...
    def gather(self, rows: Input, x: int, width: int, out: int, /) -> None: ...
    def linear(
        self, rows: Input, x: int, norm: _Norm, weight: _Matrix, bias: int, gated: bool, residual: int,
        out: int, /,
    ) -> None: ...
    def attention(
        self, positions: Input, sequences: Input, queries: Input, all_queries: bool, starts: Input,
        slots: Input, shared: Input, qkv: int, rotary: int, rotary_pairs: int, query_norm: _Norm,
        key_norm: _Norm, heads: int, kv_heads: int, head_dim: int, scale: float, window: int,
        sinks: int, pool: int, bfloat16: bool, out: int, /,
    ) -> None: ...
    def sample(
        self, logits: int, rows: int, vocab: int, temperature: int, top_k: int, top_p: int, min_p: int,
        draws: int, out: int, /,
    ) -> None: ...
    def logprobs(
        self, logits: int, rows: int, vocab: int, tokens: int, top: int, chosen: int, top_ids: int,
        top_values: int, /,
    ) -> None: ...
