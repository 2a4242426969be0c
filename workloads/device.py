"""The one GPU that a worker can see, or else the CPU."""

import gc
import platform
from typing import Any

import torch

from workloads.errors import JobError, MachineError
from workloads.job import Precision, runs_arcs_code


def open_device(needs_gpu: bool, precision: Precision) -> str:
    if torch.cuda.is_available():
        if not runs_arcs_code(precision):
            _require_kernel_support(precision)
        torch.zeros(1, device="cuda").item()  # start CUDA while the weights are being checked
        return "cuda:0"
    if not needs_gpu:
        return "cpu"
    if torch.version.cuda is None:
        raise JobError(
            f"This job needs a GPU, but PyTorch {torch.__version__} was built without CUDA. "
            "Use an image or environment with a CUDA build."
        )
    raise MachineError(
        "This job needs a GPU, but PyTorch finds none. Check that one is attached, and that its "
        f"driver supports CUDA {torch.version.cuda}."
    )


def _require_kernel_support(precision: Precision) -> None:
    """Otherwise the kernels would fail in Triton's words, and only after the download."""
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 11):
        raise JobError(
            f"On a GPU, {precision} needs PyTorch 2.11 or newer, and this is {torch.__version__}. "
            "Use a newer image or environment, or --precision arc-bf16."
        )
    if torch.cuda.get_device_capability(0) < (8, 0):
        raise JobError(
            f"This GPU is too old for {precision}, which needs Ampere or newer. Use another GPU, "
            "or set CUDA_VISIBLE_DEVICES to nothing to run a small model on the CPU."
        )


def describe() -> dict[str, Any]:
    """Plain strings only: the supervisor, which receives them, has no torch."""
    gpu = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
    return {
        "gpu": None if gpu is None else str(gpu.name),
        "uuid": None if gpu is None else f"GPU-{gpu.uuid}",
        "cuda": torch.version.cuda,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }


def release_memory() -> None:
    """Hand back all that nothing refers to, and start a new peak."""
    if torch.cuda.is_available():
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def peak_gib() -> float | None:
    return torch.cuda.max_memory_allocated() / 2**30 if torch.cuda.is_available() else None
