"""The dense decoder of Llama and Qwen."""

from torch import Tensor

from radixserve.models.config import ModelConfig
from radixserve.models.layers import Linear, PagedAttention, Parts, RMSNorm
from radixserve.models.rope import rope_frequencies
from radixserve.ops.batch import Batch
from radixserve.ops.specs import Heads


class Block:
    def __init__(self, parts: Parts, c: ModelConfig, name: str) -> None:
        self.ops, family = parts.ops, c.family
        attn, queries, keys = f"{name}.self_attn", c.heads * c.head_dim, c.kv_heads * c.head_dim
        self.attention_norm = RMSNorm(parts, f"{name}.input_layernorm", c.hidden, c.eps)
        qkv = {f"{attn}.q_proj": queries, f"{attn}.k_proj": keys, f"{attn}.v_proj": keys}
        self.qkv = Linear(parts, c.hidden, qkv, bias=family.qkv_bias, split=0)
        self.attention = PagedAttention(
            parts,
            Heads(c.heads, c.kv_heads, c.head_dim),
            RMSNorm(parts, f"{attn}.q_norm", c.head_dim, c.eps) if family.head_norms else None,
            RMSNorm(parts, f"{attn}.k_norm", c.head_dim, c.eps) if family.head_norms else None,
        )
        self.output = Linear(parts, queries, {f"{attn}.o_proj": c.hidden}, bias=family.output_bias, split=1)

        mlp = f"{name}.mlp"
        self.mlp_norm = RMSNorm(parts, f"{name}.post_attention_layernorm", c.hidden, c.eps)
        gate_up = {f"{mlp}.gate_proj": c.intermediate, f"{mlp}.up_proj": c.intermediate}
        self.gate_up = Linear(parts, c.hidden, gate_up, bias=family.mlp_bias, gated=True, split=0)
        self.down = Linear(
            parts, c.intermediate, {f"{mlp}.down_proj": c.hidden}, bias=family.mlp_bias, split=1
        )

    def __call__(self, x: Tensor, rotary: Tensor, batch: Batch, *, last: bool) -> Tensor:
        # Once the last layer has every token's keys and values, only the output rows matter.
        mixed = self.attention(self.qkv(x, norm=self.attention_norm), rotary, batch, outputs_only=last)
        x = self.output(mixed, residual=self.ops.take_outputs(x, batch) if last else x)
        return self.down(self.gate_up(x, norm=self.mlp_norm), residual=x)


class Decoder:
    """Building one reads and allocates no weights: load `parts.loadable` for that."""

    def __init__(self, parts: Parts, c: ModelConfig) -> None:
        self.ops = parts.ops
        self.frequencies = rope_frequencies(c.rope, c.head_dim).to(parts.ops.device)
        self.embedding = Linear(parts, c.hidden, {"model.embed_tokens": c.vocab})
        self.blocks = [Block(parts, c, f"model.layers.{i}") for i in range(c.layers)]
        self.norm = RMSNorm(parts, "model.norm", c.hidden, c.eps)
        self.activations = 3 * c.intermediate + 4 * c.hidden  # numbers alive at once, for each token
        self.head = self.embedding if c.tied else Linear(parts, c.hidden, {"lm_head": c.vocab})

    def forward(self, batch: Batch) -> Tensor:  # [outputs, hidden]
        x = self.ops.embed(self.embedding.packed, batch)
        rotary = self.ops.rotary(self.frequencies, batch)
        for block in self.blocks:
            x = block(x, rotary, batch, last=block is self.blocks[-1])
        return x

    def logits(self, hidden: Tensor) -> Tensor:  # [rows, vocab]
        return self.head(hidden, norm=self.norm)
