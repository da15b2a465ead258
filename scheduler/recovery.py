"""Gives a request a second try when its failure may have come from something that it shares with others."""

import copy
import logging
import secrets
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from radixserve.cache import RadixKey
from radixserve.scheduler.messages import Output
from radixserve.scheduler.open_requests import OpenRequests
from radixserve.scheduler.request import Request

log = logging.getLogger(__name__)

NAN_ERROR = "The model's logits were NaN or infinite. Its weights may be damaged, or its numbers overflow."


class Recovery:
    """A second try is a copy of the request, so a step in flight cannot give it the first try's tokens."""

    def __init__(self, requests: OpenRequests, drop_unshared: Callable[[RadixKey], None]) -> None:
        self._requests, self._drop_unshared = requests, drop_unshared

    def retry_grammar(self, request: Request, output: Output) -> bool:
        """Start the request again if `output` has its first grammar error. Returns whether it did.

        Requests with one grammar share a lexer, so this error may come from another request. The second try
        has a private lexer.
        """
        if output.fault or request.retry:
            return False
        self._requests.remove(request)
        request = copy.copy(request)
        request.retry = "private lexer"
        self._requests.add(request)
        return True

    def handle_nan(self, requests: Iterable[Request]) -> list[Output]:
        """Deal with requests whose logits were not finite. Returns the ends of those that fail for good.

        The NaN may have come from a prefix that another request computed, so each request is computed once
        more in a namespace of its own.
        """
        failed = []
        for request in requests:
            if request in self._requests and request.retry == "private prefix":
                log.warning("A request's logits were not finite, even without the cache. It has failed.")
                output = Output(request.spec.id, finish="stop", error=NAN_ERROR, fault=True)
                failed.append(self._requests.finish(request, output, keep_work=False))
            elif request in self._requests:
                log.warning("A request's logits were not finite. Its prefix is computed again.")
                self._requests.remove(request, keep_work=False)
                isolated = copy.copy(request)
                isolated.retry = "private prefix"
                isolated.start(replace(request.spec, namespace=secrets.token_hex(), pins={}))
                self._requests.add(isolated)
            # Any part of the prefix may be the cause. If a part that others use is bad, they drop it in turn.
            self._drop_unshared(request.key(len(request.tokens)))
        return failed
