"""Compiles every index kernel for NVIDIA without a device, and prints each one's name and target.

This is a process of its own because Triton's interpreter is switched on for good at import.
"""

import inspect

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import nestc_runtime.training.stages  # noqa: F401  (registers the kernels)
from nestc_runtime.core.indexing.backend import DEVICE_KERNELS
from nestc_runtime.core.indexing.triton import in_triton

if __name__ == "__main__":
    for kernel in DEVICE_KERNELS:
        lowered, (_, *own) = in_triton(kernel), inspect.signature(kernel).parameters.values()
        types = ["i32", *("i64" if each.annotation is int else "*i64" for each in own)]
        source = ASTSource(lowered, dict(zip(lowered.arg_names, types, strict=True)))
        for capability in 80, 90, 100:
            built = triton.compile(source, GPUTarget("cuda", capability, 32))
            assert built.asm["cubin"]
            print(kernel.__name__, capability)
