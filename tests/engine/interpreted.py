"""Runs the GPU kernels on the CPU, and prints their errors.

Triton reads TRITON_INTERPRET on import, so this is a program of its own.
"""

import json
import sys

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from tests.engine.operations import errors
from tests.engine.support import ODD
from workloads.evo2.kernels.launcher import Launcher
from workloads.evo2.kernels.operations import Kernels


def addmm(added, left, right, _dtype=None, *, beta=1, alpha, out=None):
    """As cuBLAS does it: float16 in, float32 sums."""
    product = alpha * (left.float() @ right.float())
    return added.copy_(product + added if beta else product)


def teach_bfloat16():
    """The interpreter would multiply bfloat16's bits as integers."""
    dot = interpreter.InterpreterBuilder.create_dot

    def widen(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        values = (handle.data.astype(np.uint32) << 16).view(np.float32)
        return interpreter.TensorHandle(values, tl.float32)

    interpreter.InterpreterBuilder.create_dot = lambda self, left, right, *rest: dot(
        self, widen(left), widen(right), *rest
    )


if __name__ == "__main__":
    teach_bfloat16()
    torch.addmm = torch.Tensor.addmm_ = addmm
    kernels = Kernels(sys.argv[1] == "precise", (9, 0), Launcher())
    print(json.dumps(errors(ODD, kernels, "cpu", lengths=(67, 1, 10))))
