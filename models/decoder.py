"""The decoder that every family is an instance of."""

from functools import partial

import torch
from torch import Tensor

from radixserve.models.description import AttentionConfig, BlockConfig, MlpConfig, ModelConfig, RopeConfig
from radixserve.models.layers.attention import Attention
from radixserve.models.layers.delta_net import DeltaNet
from radixserve.models.layers.mixture import Mixture
from radixserve.models.layers.mlp import Mlp
from radixserve.models.layers.norm import Residual, RMSNorm
from radixserve.models.layers.parts import Indivisible, Parts, Shard
from radixserve.models.layers.vocabulary import Vocabulary
from radixserve.models.rope import build_rope
from radixserve.ops.batch import Batch
from radixserve.ops.reference import ReferenceOps


class Block:
    """A mixer, which looks at earlier tokens, and an MLP, which does not."""

    mixer: Attention | DeltaNet
    mlp: Mlp | Mixture
    rope: RopeConfig | None = None

    def __init__(self, parts: Parts, c: ModelConfig, b: BlockConfig, name: str) -> None:
        def norm(module: str) -> RMSNorm:
            return RMSNorm(parts, c, f"{name}.{module}_layernorm", c.hidden)

        self.ops = parts.ops
        if isinstance(b.mixer, AttentionConfig):
            self.mixer = Attention(parts, c, b.mixer, f"{name}.self_attn", norm("input"))
            self.rope = b.mixer.rope
        else:
            self.mixer = DeltaNet(parts, c, b.mixer, f"{name}.linear_attn", norm("input"))
        self.add_mixer = Residual(parts, norm("post_attention") if c.post_norms else None)
        mlp_norm = norm("pre_feedforward" if c.post_norms else "post_attention")
        if isinstance(b.mlp, MlpConfig):
            self.mlp = Mlp(parts, c, b.mlp, f"{name}.{b.mlp_name}", mlp_norm)
        else:
            self.mlp = Mixture(parts, c, b.mlp, f"{name}.{b.mlp_name}", mlp_norm)
        self.add_mlp = Residual(parts, norm("post_feedforward") if c.post_norms else None)

    def __call__(self, x: Tensor, rotary: Tensor | None, batch: Batch, *, last: bool) -> Tensor:
        # Once the last mixer has stored what it needs of every token, only the output rows matter.
        mixed = self.mixer(x, rotary, batch, outputs_only=last)
        x = self.add_mixer(self.ops.take_outputs(x, batch) if last else x, partial(self.mixer.output, mixed))
        return self.add_mlp(x, partial(self.mlp, x))


class Decoder:
    """Building one reads and allocates no weights: load `parts.loadable` for that."""

    def __init__(self, parts: Parts, c: ModelConfig) -> None:
        self.ops = ops = parts.ops
        table = "model.embed_tokens"
        self.embedding = Vocabulary(parts, c, table, exact=True)
        # Gemma was trained with this factor rounded as its weights are.
        self.embedding_scale = torch.tensor(c.embedding_scale, dtype=ops.dtype).item()
        before = parts.multiplied
        self.blocks = [Block(parts, c, b, f"model.layers.{i}") for i, b in enumerate(c.blocks)]
        a_key = sum(2 * a.heads.queries * a.heads.dim for a in parts.attention if not a.heads.window)
        # The position at which a token's attention takes as much arithmetic as its products.
        self.reach = (parts.multiplied - before) / max(a_key, 1)
        self.norm = RMSNorm(parts, c, "model.norm", c.hidden)
        head = table if c.tied else "lm_head"
        self.head = self.embedding if c.tied and not parts.int8 else Vocabulary(parts, c, head)
        self.ropes = {block.rope: build_rope(block.rope, ops.device) for block in self.blocks if block.rope}
        widest = max(max(block.mixer.activations, block.mlp.activations) for block in self.blocks)
        self.activations = widest + 4 * c.hidden  # numbers alive at once, for each token

    def forward(self, batch: Batch) -> Tensor:  # [outputs, hidden]
        """A shard takes token ids as `embedding.rows_of` gives them."""
        x = self.embedding.embed(batch, self.embedding_scale)
        rotary = {key: self.ops.rotary(r.frequencies, batch, r.scale) for key, r in self.ropes.items()}
        for block in self.blocks:
            x = block(x, rotary[block.rope] if block.rope else None, batch, last=block is self.blocks[-1])
        return x

    def logits(self, hidden: Tensor) -> Tensor:  # [rows, vocab]
        return self.head.logits(hidden, self.norm)


def check_divides(c: ModelConfig, size: int) -> None:
    """Refuses a number of ranks that the model cannot be split among, and names those that it can."""
    ops = ReferenceOps(torch.device("cpu"), torch.bfloat16)

    def fault(size: int) -> Indivisible | None:
        try:  # Heads are split evenly, so if any rank starts inside a quantized group, the second does.
            Decoder(Parts(ops, Shard(min(1, size - 1), size)), c)
        except Indivisible as error:
            return error
        return None

    if error := fault(size):
        most = min(block.mixer.queries for block in c.blocks if isinstance(block.mixer, AttentionConfig))
        sizes = ", ".join(str(each) for each in range(1, most + 1) if not fault(each))
        raise Indivisible(f"--tp-size {size} does not divide this model. {error} These sizes do: {sizes}.")
