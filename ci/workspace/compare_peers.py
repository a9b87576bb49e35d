"""Replays traces on a real GPU through the workspace, PyTorch's allocator and cudaMallocAsync.

    compare_peers.py GDRKIT [--rounds N] TRACE.csv...

The allocators take turns, each in a fresh process. It fails if the workspace's first pass holds more
than the tightest peer's; times are only shown. It needs PyTorch, the CUDA headers and a C++ compiler.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

Figures = dict[str, Any]
OURS = "gdrkit workspace"


def build_peers(program: Path) -> None:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit("PyTorch is not installed")
    torch = Path(spec.origin).parent
    cuda = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    libraries = [flag for path in (torch / "lib", cuda / "lib64") for flag in (f"-L{path}", f"-Wl,-rpath,{path}")]
    source = Path(__file__).with_name("peers.cpp")
    includes = [f"-I{torch}/include", f"-I{cuda}/include"]
    command = ["c++", "-std=c++20", "-O2", *includes, source, "-o", program, *libraries]
    subprocess.run([*command, "-lc10_cuda", "-lc10", "-lcudart"], check=True)


def run(command: list[Any], **variables: str) -> Figures:
    done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def one_round(gdrkit: Path, peers: Path, trace: Path) -> dict[str, Figures]:
    ours = run([gdrkit, "bench", "workspace", "--memory", "gpu", "-n", "20", "--trace", trace, "--json", "-"])
    return {
        OURS: ours["results"][0],
        "PyTorch": run([peers, "pytorch", trace], PYTORCH_ALLOC_CONF="expandable_segments:False"),
        "PyTorch, expandable": run([peers, "pytorch", trace], PYTORCH_ALLOC_CONF="expandable_segments:True"),
        "cudaMallocAsync": run([peers, "async", trace]),
    }


def show(trace: Path, best: dict[str, Figures]) -> bool:
    """Prints one trace's table, and says whether the workspace is the tightest."""
    ours, peers = best[OURS], [figures for name, figures in best.items() if name != OURS]
    live = ours["peak_live_bytes"]
    print(f"\n{trace.name:24} {'warm ns':>8} {'first ns':>9} {'first peak':>10} {'warm peak':>10}  (peaks over live bytes)")
    for name, figures in best.items():
        print(
            f"  {name:22} {figures['ns_per_pair']:8.1f} {figures['first_pass_ns_per_pair']:9.0f}"
            f" {figures['peak_reserved_bytes'] / live:10.4f} {figures['warm_peak_reserved_bytes'] / live:10.4f}"
        )
    print(
        f"  {min(peer['ns_per_pair'] for peer in peers) / ours['ns_per_pair']:.1f} times as fast as the fastest peer;"
        f" {ours['dropping_ns_per_pair']:.1f} ns by drop; {ours['remapped_pages']} pages remapped;"
        f" second half: {ours['steady_reserved_bytes'] / live:.4f}, {ours['steady_driver_calls']} driver calls",
        flush=True,
    )
    return all(ours["peak_reserved_bytes"] <= peer["peak_reserved_bytes"] for peer in peers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("gdrkit", type=Path)
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=2, choices=range(1, 100), metavar="N")
    arguments = parser.parse_args()
    looser = []
    with tempfile.TemporaryDirectory() as folder:
        peers = Path(folder, "peers")
        build_peers(peers)
        for trace in arguments.traces:
            rounds = [one_round(arguments.gdrkit.resolve(), peers, trace) for _ in range(arguments.rounds)]
            best = {name: min((turn[name] for turn in rounds), key=lambda run: run["ns_per_pair"]) for name in rounds[0]}
            if not show(trace, best):
                looser.append(trace.name)
    if looser:
        sys.exit(f"a peer holds less memory on {', '.join(looser)}")


if __name__ == "__main__":
    main()
