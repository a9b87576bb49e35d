"""Makes gdrkit's workspace PyTorch's CUDA allocator.

    import gdrkit_torch
    allocator = gdrkit_torch.install("target/release/libgdrkit_torch.so")  # before any CUDA tensor
    for batch in batches:
        train(batch)
        allocator.end_step()
    print(allocator.stats())
"""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

import torch

# libstdc++'s std::__throw_runtime_error(const char *). PyTorch turns it into a RuntimeError.
_THROW = "_ZSt21__throw_runtime_errorPKc"
_FIGURES = (
    "live_bytes",
    "peak_live_bytes",
    "reserved_bytes",
    "peak_reserved_bytes",
    "driver_calls",
    "remapped_pages",
    "planned_steps",
)


class _Stats(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint64) for name in _FIGURES]


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


class Allocator:
    """The installed allocator. Any thread may call its methods."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.gdrkit_torch_end_step.restype = ctypes.c_bool
        library.gdrkit_torch_stats.restype = _Stats

    def end_step(self) -> None:
        """Marks the end of an iteration, so that iterations that repeat get a plan."""
        if not self._library.gdrkit_torch_end_step():
            raise RuntimeError("gdrkit could not end the step; the cause is on standard error")

    def stats(self, device: int = 0) -> dict[str, int]:
        """One GPU's figures, in place of torch.cuda.memory_stats()."""
        stats = self._library.gdrkit_torch_stats(ctypes.c_int(device))
        return {name: getattr(stats, name) for name in _FIGURES}


def install(library: str | os.PathLike[str], *, max_bytes: int = 0, record_stream: bool = True) -> Allocator:
    """Installs libgdrkit_torch.so for the rest of the process.

    max_bytes limits each GPU's workspace. record_stream=False makes Tensor.record_stream do nothing,
    which corrupts tensors that two streams use; it is there to show that a test can see that.
    """
    if not 0 <= max_bytes < 1 << 48:
        raise ValueError(f"max_bytes must be from 0, for no limit, to under 256 TiB, not {max_bytes}")
    path = str(Path(library).resolve(strict=True))
    loaded = ctypes.CDLL(path)
    pluggable = torch.cuda.memory.CUDAPluggableAllocator(path, "gdrkit_torch_alloc", "gdrkit_torch_free")
    hooks = pluggable.allocator()
    hooks.set_reset_fn(_address(loaded, "gdrkit_torch_trim"))
    if record_stream:
        hooks.set_record_stream_fn(_address(loaded, "gdrkit_torch_record_stream"))
    torch.cuda.memory.change_current_allocator(pluggable)
    loaded.gdrkit_torch_set_error_handler(ctypes.c_void_p(_address(ctypes.CDLL("libstdc++.so.6"), _THROW)))
    loaded.gdrkit_torch_set_max_bytes(ctypes.c_uint64(max_bytes))
    return Allocator(loaded)
