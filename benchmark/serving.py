"""Times radixserve and its peers on the five workloads, one server at a time, and prints the ratios."""

import argparse
import sys
from pathlib import Path

from benchmark.client import complete
from benchmark.dataset import add_data_path, load_problems
from benchmark.peers import PEERS, add_locations, checkpoint
from benchmark.servers import running
from benchmark.workloads import WORKLOADS, run_workload

SERVERS = ["radixserve", "no-cache", *PEERS]


def table(seconds: dict[str, dict[str, float]]) -> str:
    """`seconds` is by server, then by workload."""
    groups = {"times the faster peer": PEERS, "gain from the cache": ["no-cache"]}
    ratios = {title: rivals for title, names in groups.items() if (rivals := seconds.keys() & names)}
    if "radixserve" not in seconds:
        ratios = {}
    rows = [["workload", *(f"{server} (s)" for server in seconds), *ratios]]
    rows.append(["-"] * len(rows[0]))
    for name in next(iter(seconds.values())):
        figures = [times[name] for times in seconds.values()]
        for rivals in ratios.values():
            figures.append(min(seconds[rival][name] for rival in rivals) / seconds["radixserve"][name])
        rows.append([name, *(f"{figure:.2f}" for figure in figures)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_path(parser)
    add_locations(parser)
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=["radixserve", *PEERS])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeat", type=int, default=3, help="the best of this many runs counts")
    parser.add_argument("--patience", type=float, default=120, help="seconds after which no run is repeated")
    args = parser.parse_args()

    peers: Path = args.peers_dir.resolve()
    if missing := [name for name in args.servers if name in PEERS and not (peers / name).is_dir()]:
        raise SystemExit(
            f"{' and '.join(missing)} not found in {peers}. Run: python -m benchmark.peers.install"
        )
    problems, model = load_problems(args.data_path), checkpoint(args.model)
    seconds: dict[str, dict[str, float]] = {}
    for server in args.servers:
        with running(server, model, peers) as url:
            complete(url, "Warm up.", max_tokens=8)
            for name in args.workloads:
                runs: list[float] = []
                while len(runs) < args.repeat and sum(runs) < args.patience:
                    runs.append(run_workload(url, WORKLOADS[name](problems)).seconds)
                print(f"{server}: {name} took {', '.join(f'{run:.2f}' for run in runs)} s", file=sys.stderr)
                seconds.setdefault(server, {})[name] = min(runs)
    print(table(seconds))


if __name__ == "__main__":
    main()
