"""Time the channel's lanes within one machine beside their peers, in one run.

    python3 ci/channel_speed.py GDRKIT [--memory gpu|host]

The same-process and IPC lanes are held against a bare device copy, and the TCP lane against Gloo's
send and receive, staged through pinned memory. It needs PyTorch, and fails only for a wrong result.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

MIB = 1 << 20
COPY_BYTES = 256 * MIB
TCP_BYTES = [MIB, 16 * MIB, 256 * MIB]
SAMPLES = 12


def median_rate(size: int, count: int, batch: Callable[[int], None]) -> float:
    """GB/s of the median batch of `count` operations, after one batch to warm up."""
    seconds = []
    for _ in range(SAMPLES + 1):
        start = time.perf_counter()
        batch(count)
        seconds.append(time.perf_counter() - start)
    return size * count / statistics.median(seconds[1:]) / 1e9


def bare_copy(one_at_a_time: bool) -> float:
    source, target = torch.ones(2, COPY_BYTES, dtype=torch.uint8, device="cuda")

    def batch(count: int) -> None:
        for _ in range(count):
            target.copy_(source)
            if one_at_a_time:
                torch.cuda.synchronize()
        torch.cuda.synchronize()

    return median_rate(COPY_BYTES, 50, batch)


def gloo_rank(rank: int, meeting: str, on_gpu: bool) -> None:
    """Rank 0 sends, and prints its rate at each size. A batch ends once rank 1 has all of it."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2)
    rates = []
    for size in TCP_BYTES:
        staged = torch.zeros(size, dtype=torch.uint8, pin_memory=on_gpu)
        tensor = staged.cuda() if on_gpu else staged
        tensor.fill_(7 if rank == 0 else 0)

        def batch(count: int) -> None:
            for _ in range(count):
                if rank == 0:
                    dist.send(staged.copy_(tensor), 1)
                else:
                    dist.recv(staged, 0)
                    tensor.copy_(staged)
            dist.barrier()

        rates.append(median_rate(size, max(1, 32 * MIB // size), batch))
        assert bool((tensor == 7).all())
    dist.destroy_process_group()
    if rank == 0:
        print(json.dumps(rates))


def two_processes(command: list[str]) -> str:
    """Runs a command as two ranks, and returns what rank 0 prints."""
    with tempfile.TemporaryDirectory() as folder:
        command = [*command, "--rendezvous", f"{folder}/meet", "--rank"]
        with subprocess.Popen([*command, "1"], stdout=subprocess.DEVNULL) as second:
            try:
                return subprocess.check_output([*command, "0"], text=True)
            except subprocess.CalledProcessError:
                second.kill()
                raise


def channel(gdrkit: str, memory: str, lane: str, sizes: list[int], depth: int) -> list[float]:
    """GB/s of the median batch at each size, which are 16 times apart."""
    command = [gdrkit, "bench", "channel-bw", "--memory", memory, "--lane", lane, "--json", "-"]
    command += ["-b", str(sizes[0]), "-e", str(sizes[-1]), "-f", "16", "--depth", str(depth)]
    if lane == "same-process":
        output = subprocess.check_output(command, text=True)
    else:
        output = two_processes([*command, "--ranks", "2", "--iface", "127.0.0.1"])
    points = json.loads(output)["results"][0]["points"]
    return [it["bytes"] / statistics.median(it["samples_us"]) / 1e3 for it in points]


def show(what: str, size: int, ours: float, peer: str, theirs: float) -> None:
    figures = f"{ours:7.2f} GB/s, {ours / theirs:.3f} times {peer} ({theirs:.2f})"
    print(f"{what:26} {size // MIB:4} MiB {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gdrkit")
    parser.add_argument("--memory", choices=["gpu", "host"], default="gpu")
    parser.add_argument("--rendezvous", help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rendezvous:
        return gloo_rank(args.rank, args.rendezvous, args.memory == "gpu")

    depths = {1: "one at a time", 2: "back to back"}
    for depth, pace in depths.items() if args.memory == "gpu" else []:
        bare = bare_copy(one_at_a_time=depth == 1)
        for lane in ["same-process", "ipc"]:
            [ours] = channel(args.gdrkit, "gpu", lane, [COPY_BYTES], depth)
            show(f"{lane}, {pace}", COPY_BYTES, ours, "a bare copy", bare)
    gloo = json.loads(two_processes([sys.executable, *sys.argv]))
    for depth, pace in depths.items():
        rates = channel(args.gdrkit, args.memory, "tcp", TCP_BYTES, depth)
        for size, ours, theirs in zip(TCP_BYTES, rates, gloo, strict=True):
            show(f"tcp, {pace}", size, ours, "Gloo", theirs)


if __name__ == "__main__":
    main()
