"""The options that the front end adds to the scheduler's."""

from dataclasses import dataclass

from radixserve.engine.options import option
from radixserve.scheduler.options import Options
from radixserve.server.text.formats.names import CALL_PARSERS, REASONING_PARSERS


@dataclass(frozen=True, kw_only=True)
class TextOptions(Options):
    chat_template: str | None = option(None, "a Jinja file to use in place of the model's own template")
    trust_remote_code: bool = option(False, "let the model's tokenizer run its own Python code")
    reasoning_parser: str = option(
        "auto", "auto follows the chat template", choices=("auto", "none", *REASONING_PARSERS)
    )


@dataclass(frozen=True, kw_only=True)
class ServerOptions(TextOptions):
    host: str = option("127.0.0.1", "the address to listen on")
    port: int = option(30000, "0 picks a free one")
    api_key: str | None = option(None, "the key that clients must send (default: $RADIXSERVE_API_KEY)")
    dp_size: int = option(1, "replicas, on Ray Serve", most=2**12)
    ray_address: str | None = option(None, "a Ray cluster for the replicas (default: start a local one)")
    served_model_name: str | None = option(None, "the name in replies (default: MODEL)")
    tool_call_parser: str = option(
        "auto", "auto follows the chat template", choices=("auto", "none", *CALL_PARSERS)
    )
    enable_cache_report: bool = option(
        False, "accepted for SGLang's scripts; cached tokens are always reported"
    )
    enable_metrics: bool = option(False, "accepted for SGLang's scripts; it changes nothing")
