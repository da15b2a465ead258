"""Holds back a request's sampled token while its slow grammar is consuming that token on another thread.

Only the grammar can say whether the token ends the answer, or must not be used.
"""

from collections.abc import Iterable, Iterator

from radixserve.engine.logits_processor import LogitsProcessor
from radixserve.engine.step import TokenScore
from radixserve.scheduler.request import ScheduledRequest

Sample = tuple[ScheduledRequest, list[int], list[TokenScore] | None]  # what a step gave one request


class LateTokens:
    def __init__(self) -> None:
        self._held: dict[LogitsProcessor, Sample] = {}

    def on_time(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Yield the samples that can be handed out now, and hold the others for `take_ready`."""
        for sample in samples:
            if (processor := sample[0].request.processor) and processor.job:
                self.hold(processor, sample)
            else:
                yield sample

    def hold(self, processor: LogitsProcessor, sample: Sample) -> None:
        self._held[processor] = sample

    def take_ready(self) -> list[Sample]:
        ready = [processor for processor in self._held if processor.catch_up()]
        return [self._held.pop(processor) for processor in ready]
