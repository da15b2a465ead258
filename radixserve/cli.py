"""The command line: `radixserve serve` and `radixserve chat`."""

import argparse
import sys
from dataclasses import fields

from radixserve import chat
from radixserve.engine.distributed.processes import run_node
from radixserve.engine.options import value_type
from radixserve.errors import LoadError
from radixserve.models.files import fetch_metadata
from radixserve.scheduler.process import configure_logging
from radixserve.server.launch import serve
from radixserve.server.link import SchedulerGone
from radixserve.server.options import ServerOptions


def build_parser() -> argparse.ArgumentParser:
    """The parser of `radixserve serve`, with a flag for each field of ServerOptions."""
    parser = argparse.ArgumentParser(
        "radixserve",
        usage="radixserve serve MODEL [options]\n       radixserve chat [--help]",
        description="Serve a model over OpenAI's HTTP API.",
        allow_abbrev=False,
    )
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("model", nargs="?", metavar="MODEL", help="a hub id or a folder")
    model.add_argument("--model-path", metavar="MODEL", help="the same, as a flag")
    for spec in fields(ServerOptions):
        flag, help = "--" + spec.name.replace("_", "-"), spec.metadata["help"]
        if spec.type is bool:
            parser.add_argument(flag, action="store_true", help=help)
            continue
        help += "" if spec.default is None else " (default: %(default)s)"
        parser.add_argument(
            flag,
            type=value_type(spec),
            default=spec.default,
            choices=spec.metadata["choices"] or None,
            help=help,
        )
    return parser


def main() -> None:
    parser, argv = build_parser(), sys.argv[1:]
    if argv[:1] == ["chat"]:
        return chat.main(argv[1:])
    serving = argv[:1] == ["serve"]  # As in SGLang, --model-path works without a command.
    arguments = vars(parser.parse_args(argv[serving:]))
    models = arguments.pop("model"), arguments.pop("model_path")
    if models[0] and not serving:
        parser.error(f"{models[0]} is not a command")
    configure_logging()
    try:
        model, options = models[0] or models[1] or "", ServerOptions(**arguments)
        if options.node_rank:
            return run_node(model, fetch_metadata(model), options)
        serve(model, options)
    except (LoadError, SchedulerGone) as error:
        sys.exit(f"radixserve: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
