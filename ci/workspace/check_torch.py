"""Checks the pluggable allocator on a real GPU:  check_torch.py libgdrkit_torch.so

PyTorch takes one allocator for the life of a process, so each case runs in a process of its own.
"""

from __future__ import annotations

import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "hw" / "torch"))

import gdrkit_torch
import torch
from transformers import GPT2Config, GPT2LMHeadModel

STEPS = 20
MIB = 1 << 20


def train(library: str | None) -> dict[str, Any]:
    """GPT-2 small with AdamW on 8 x 512 random tokens, with deterministic kernels."""
    allocator = gdrkit_torch.install(library) if library else None
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(1)
    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config(attn_implementation="eager", use_cache=False)).train()
        tokens = torch.randint(50257, (8, 512))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    losses, times = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if allocator:
            allocator.end_step()
        times.append(1e3 * (time.perf_counter() - start))
    free, total = torch.cuda.mem_get_info()
    figures = allocator.stats() if allocator else {
        "peak_live_bytes": torch.cuda.max_memory_allocated(),
        "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
    }
    return {
        "losses": losses,
        "first_five_steps_ms": round(sum(times[:5])),
        "step_ms": round(statistics.median(times[STEPS // 2 :]), 2),
        "device_used_bytes": total - free,
        **figures,
    }


def side_stream_survives(library: str, record_stream: bool) -> bool:
    """Frees a tensor that a delayed side stream has yet to read, and allocates and fills another."""
    gdrkit_torch.install(library, record_stream=record_stream)
    side = torch.cuda.Stream()
    copy = torch.zeros(16 * MIB, device="cuda")
    # The first turn loads the kernels and maps the pages, which can wait for the GPU.
    for _ in range(3):
        source = torch.full_like(copy, 1.0)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            copy.copy_(source)
        source.record_stream(side)
        del source
        successor = torch.full_like(copy, 2.0)
        torch.cuda.synchronize()
        del successor
    return bool((copy == 1.0).all())


def limits_and_threads(library: str) -> str:
    """Runs out of memory, then works on four threads and streams. Returns the error's text."""
    allocator = gdrkit_torch.install(library, max_bytes=256 * MIB)
    try:
        torch.empty(512 * MIB, dtype=torch.uint8, device="cuda")
    except RuntimeError as error:
        message = str(error)
    else:
        raise AssertionError("the limit was not kept")

    def churn(value: int) -> bool:
        with torch.cuda.stream(torch.cuda.Stream()):
            sums = [torch.full((100_000 + 997 * turn,), value, device="cuda").sum() for turn in range(300)]
            return all(total.item() == value * (100_000 + 997 * turn) for turn, total in enumerate(sums))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(churn, range(1, 5))), "a thread's tensors were overwritten"
    torch.cuda.empty_cache()
    assert allocator.stats()["reserved_bytes"] == 0, allocator.stats()
    return message


def isolated(case: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(case, arguments).get(timeout=60)


def main(library: str) -> None:
    plain, ours = isolated(train, None), isolated(train, library)
    for name, run in (("PyTorch", plain), ("gdrkit", ours)):
        print(name, {**run, "losses": (run["losses"][0], run["losses"][-1])}, flush=True)
    message = isolated(limits_and_threads, library)
    print(message)
    checks = {
        "the losses are the same, bit for bit": ours["losses"] == plain["losses"],
        "the loss falls": ours["losses"][-1] < ours["losses"][0],
        "repeating steps follow a plan": ours["planned_steps"] >= STEPS // 2,
        "a side stream's tensor survives": isolated(side_stream_survives, library, True),
        "without the record-stream hook it does not": not isolated(side_stream_survives, library, False),
        "running out of memory raises an error with the figures": f"{512 * MIB} bytes requested" in message,
    }
    for name, held in checks.items():
        print("ok    " if held else "FAILED", name)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main(*sys.argv[1:])
