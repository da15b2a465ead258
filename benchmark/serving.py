"""Times radixserve and its peers on the five workloads, one server at a time, beside the machine's limits."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from transformers import AutoTokenizer

from benchmark import profiled, report
from benchmark.client import complete
from benchmark.dataset import add_data_path, load_problems
from benchmark.limits import Costs, Limit, measure_peaks
from benchmark.peers import PEERS, add_locations, checkpoint
from benchmark.servers import OURS, peak_megabytes, started
from benchmark.shapes import CPU_SHAPES, write_shape
from benchmark.workloads import WORKLOADS, Run, run_workload
from radixserve.models.config import load_config
from radixserve.models.files import fetch_metadata


def time_server(server: str, model: Path, args: argparse.Namespace) -> Iterator[tuple[Run, report.Result]]:
    problems, flags = load_problems(args.data_path), ["--load-format", "dummy"] if args.shape else []
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder, "profile.json") if args.profile and server in OURS else None
        with started(server, model, args.peers_dir.resolve(), *flags, profile=profile) as (url, pid):
            complete(url, "Warm up.", max_tokens=8)
            for name in args.workloads:
                runs: dict[float, tuple[Run, dict[str, float]]] = {}
                if profile:
                    profiled.take(url, profile)
                while len(runs) < args.repeat and sum(runs) < args.patience:
                    run = run_workload(url, WORKLOADS[name](problems))
                    runs[run.seconds] = run, profiled.take(url, profile) if profile else {}
                print(f"{server}: {name} took {', '.join(f'{run:.2f}' for run in runs)} s", file=sys.stderr)
                best, seconds = runs[min(runs)]
                result = report.Result(best.seconds, peak_megabytes(pid), profile=seconds)
                if server != "openvino" and not args.no_latency:  # Our wrapper of it does not stream.
                    streamed = run_workload(url, WORKLOADS[name](problems), stream=True)
                    result.waits, result.gaps = streamed.waits, streamed.gaps
                yield best, result


def measure(server: str, model: Path, args: argparse.Namespace) -> dict[str, report.Result]:
    costs = Costs.of(load_config(model)) if server in OURS else None
    before = measure_peaks(server == "avx2") if costs else {}
    timed = dict(zip(args.workloads, time_server(server, model, args), strict=True))
    if costs:
        peaks = {key: max(rate, before[key]) for key, rate in measure_peaks(server == "avx2").items()}
        rates = (f"{key} {rate / 1e9:.0f} {'GB' if key == 'memory' else 'GOP'}/s" for key, rate in peaks.items())
        print(f"Peaks beside {server}: {', '.join(rates)}\n", flush=True)
        limit, encode = Limit(costs, peaks, server == "int8"), AutoTokenizer.from_pretrained(model).encode
        for run, result in timed.values():
            result.limit = limit.seconds(run.conversations, run.tokens, encode)
    return {name: result for name, (_, result) in timed.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_path(parser)
    add_locations(parser)
    parser.add_argument("--shape", choices=CPU_SHAPES, help="dummy weights, behind the tokenizer of --model")
    parser.add_argument("--servers", nargs="+", choices=[*OURS, *PEERS], default=["radixserve", *PEERS])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeat", type=int, default=3, help="the best of this many runs counts")
    parser.add_argument("--patience", type=float, default=120, help="seconds after which no run is repeated")
    parser.add_argument("--no-latency", action="store_true", help="skip the streamed run of each workload")
    parser.add_argument("--profile", action="store_true", help="show where our time goes, by operation")
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    args = parser.parse_args()

    peers: Path = args.peers_dir.resolve()
    if args.shape and "openvino" in args.servers:
        parser.error("OpenVINO cannot run a --shape. Pass --servers radixserve vllm.")
    if args.plot and "radixserve" not in args.servers:
        parser.error("--plot needs radixserve among the --servers.")
    if missing := [name for name in args.servers if name in PEERS and not (peers / name).is_dir()]:
        raise SystemExit(
            f"{' and '.join(missing)} not found in {peers}. Run: python -m benchmark.peers.install"
        )
    with tempfile.TemporaryDirectory() as folder:
        if args.shape:
            write_shape(CPU_SHAPES[args.shape], fetch_metadata(args.model), Path(folder))
        model = Path(folder) if args.shape else checkpoint(args.model)
        results = {server: measure(server, model, args) for server in args.servers}
    profiles = [report.profile(name, results[name]) for name in results if args.profile and name in OURS]
    print(report.ratios(results), report.details(results), *profiles, sep="\n\n")
    if args.plot:
        args.plot.write_text(report.plot(results))


if __name__ == "__main__":
    main()
