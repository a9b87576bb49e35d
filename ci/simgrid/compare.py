#!/usr/bin/env python3
"""Times a ring all-reduce of 256 MiB in gdrkit's simulator and in SimGrid, by turns.

Both are timed as whole processes. gdrkit runs its real channel code and verifies the payload;
SimGrid moves no data. Only a wrong result fails, since times depend on the machine's load.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

BYTES = 256 << 20
# The cheapest model that still shares links fairly, and the cheapest threads.
SIMGRID_SETTINGS = {
    "network/model": "CM02",
    "network/crosstraffic": "no",
    "network/TCP-gamma": "0",
    "smpi/simulate-computation": "no",
    "smpi/privatization": "no",
    "smpi/wtime": "0",
    "contexts/factory": "raw",
    "contexts/stack-size": "128",
    "contexts/guard-size": "0",
}


class Timed(NamedTuple):
    wall_s: float
    cpu_s: float
    output: str


def timed(command: list[str], folder: Path) -> Timed:
    def cpu_s() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    wall_before, cpu_before = time.monotonic(), cpu_s()
    done = subprocess.run(command, cwd=folder, check=False, capture_output=True, text=True)
    if done.returncode != 0:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr}")
    return Timed(time.monotonic() - wall_before, cpu_s() - cpu_before, done.stdout)


def simgrid_command(ranks: int, folder: Path) -> list[str]:
    """Writes a platform of one host for each rank, with 400 Gb/s each way on one switch."""
    (folder / "hosts").write_text("".join(f"node-{rank}\n" for rank in range(ranks)))
    (folder / "platform.xml").write_text(
        '<?xml version="1.0"?><!DOCTYPE platform SYSTEM "https://simgrid.org/simgrid.dtd">'
        f'<platform version="4.1"><cluster id="all" prefix="node-" suffix="" radical="0-{ranks - 1}"'
        ' speed="1Gf" bw="400Gbps" lat="1us" sharing_policy="SPLITDUPLEX"/></platform>'
    )
    settings = [f"--cfg={name}:{value}" for name, value in SIMGRID_SETTINGS.items()]
    layout = ["-np", str(ranks), "-platform", "platform.xml", "-hostfile", "hosts"]
    return ["smpirun", *layout, *settings, "--log=root.thres:error", "./ring", str(BYTES)]


def simulated_us(output: str, ranks: int) -> float:
    """The simulated time in a run file of gdrkit, which must be complete and right."""
    (result,) = json.loads(output)["results"]
    (point,) = result["points"]
    if point["wrong"] != 0 or result["messages"] < 2 * ranks * (ranks - 1):
        raise SystemExit(f"{point['wrong']} wrong elements, in {result['messages']} messages")
    return float(point["time_us"])


def compare(gdrkit: Path, ranks: int, rounds: int, folder: Path) -> None:
    ours = [str(gdrkit), "bench", "all-reduce", "--algorithm", "ring", "--sim", "h100-ndr"]
    ours += f"--nodes {ranks} --gpus-per-node 1 -b {BYTES} -e {BYTES} -n 1 -w 0 --json -".split()
    commands = {
        "SimGrid": simgrid_command(ranks, folder),
        "gdrkit --no-check": [*ours, "--no-check"],
        "gdrkit": ours,
    }
    turns = [{name: timed(command, folder) for name, command in commands.items()} for _ in range(rounds)]
    peer_s = statistics.median(turn["SimGrid"].cpu_s for turn in turns)
    for name in commands:
        runs = [turn[name] for turn in turns]
        wall_s = statistics.median(run.wall_s for run in runs)
        cpu_s = statistics.median(run.cpu_s for run in runs)
        time_us = float(runs[0].output) if name == "SimGrid" else simulated_us(runs[0].output, ranks)
        print(
            f"{ranks:5} ranks  {name:18} {wall_s:6.2f} s wall  {cpu_s:6.2f} s CPU"
            f"  {cpu_s / peer_s:5.2f} of SimGrid's CPU  {time_us / 1e3:6.1f} ms simulated",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    gdrkit = Path(os.environ.get("GDRKIT", "target/release/gdrkit")).resolve(strict=True)
    source = Path(__file__).resolve().with_name("ring.c")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["smpicc", "-O3", source, "-o", "ring"], cwd=folder, check=True)
        for ranks in args.ranks:
            compare(gdrkit, ranks, args.rounds, Path(folder))


if __name__ == "__main__":
    main()
