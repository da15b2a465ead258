"""What all ranks do alike, to agree on a model as they load it."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from radixserve.engine.distributed.group import Group, find_store, open_group, serve_store
from radixserve.engine.options import EngineOptions
from radixserve.errors import LoadError, load_errors
from radixserve.models.description import ModelConfig
from radixserve.ops.base import Ops


@dataclass(frozen=True)
class Task:
    """What an engine loads. Its fields are Engine's arguments."""

    model: str
    folder: Path
    options: EngineOptions
    prefill_tokens: int | None
    sequences: int

    def facts(self) -> dict[str, Any]:
        options = {spec.name: getattr(self.options, spec.name) for spec in fields(EngineOptions)}
        return vars(self) | {"folder": str(self.folder), "options": options}

    @classmethod
    def from_facts(cls, facts: dict[str, Any]) -> Self:
        folder, options = Path(facts["folder"]), EngineOptions(**facts["options"])
        return cls(facts["model"], folder, options, facts["prefill_tokens"], facts["sequences"])


class Peers(ABC):
    """A rank's view of the others. They may load one task after another, on the same devices."""

    rank: int
    _group: Group | None = None

    @abstractmethod
    def exchange(self, mine: dict[str, Any]) -> list[dict[str, Any]]:
        """Each rank's facts, once all have given theirs, however long that takes."""

    @abstractmethod
    def _hosts(self) -> tuple[str, str]:
        """This rank's address, and rank 0's."""

    def join(self, task: Task, ops: Ops, config: ModelConfig) -> Group:
        # Only rank 0 needs the tokens that end an answer.
        model = hashlib.sha256(repr(replace(config, eos_ids=frozenset())).encode()).hexdigest()
        # Each rank routes tokens to experts for itself, so they must all round alike.
        facts = self.exchange({"model": model, "kernels": ops.numerics})
        for rank, theirs in enumerate(facts):
            if theirs["model"] != facts[0]["model"]:
                raise LoadError(f"Rank {rank} has another model than rank 0. Give every node the same one.")
            if theirs["kernels"] != facts[0]["kernels"]:
                raise LoadError(
                    f"Rank {rank} runs {theirs['kernels']}, and rank 0 {facts[0]['kernels']}. Use devices of "
                    "one kind, or give node 0 a --device, --kernels or --attention-backend that all can run."
                )
        self._group = self._group or self._connect(task.options, ops)
        return self._group

    def least(self, sizes: dict[str, int]) -> dict[str, int]:
        """The pools that every rank has room for."""
        everyones = self.exchange(sizes)
        return {pool: min(theirs[pool] for theirs in everyones) for pool in sizes}

    def _connect(self, options: EngineOptions, ops: Ops) -> Group:
        (here, leader), one_machine = self._hosts(), options.nnodes == 1
        with load_errors("The ranks cannot connect. Let the nodes reach each other on every port"):
            if self.rank:
                store = find_store(leader, self.exchange({})[0]["store"])
            else:
                store, place = serve_store(here, one_machine)
                self.exchange({"store": place})
            return open_group(store, self.rank, options.tp_size, ops, here, one_machine)
