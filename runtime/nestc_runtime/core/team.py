"""Runs a host kernel on a team of torch's OpenMP threads, as `#pragma omp parallel for` would.

The threads run only machine code. If each had to take the GIL to start, they would start in turn.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nestc_runtime.core import internals
from nestc_runtime.core.internals import BaseContext, CompileResult, Context, Signature, cgutils
from nestc_runtime.core.jit import host_kernel

_INT = ir.IntType(32)
# The fields of the job that a team is given.
_NEXT_SHARE, _FAILED, _SHARES, _COUNT, _ARGUMENTS = range(5)


def run_in_shares(
    kernel: Callable[..., None], shares: int, count: int, arguments: tuple[object, ...]
) -> None:
    """Calls `kernel(first, stop, *arguments)` for that many even shares of `count` places."""
    # The whole team is woken, since OpenMP would end the threads that a smaller one leaves out.
    if _launcher(kernel)(_gomp_parallel(), torch.get_num_threads(), shares, count, arguments):
        raise MemoryError("a host kernel could not get memory on one of its threads")


@cache
def _gomp_parallel() -> int | None:
    """Its address is passed as a number, so that a launcher can be kept on disk."""
    return ctypes.cast(ctypes.CDLL(internals.torch_library).GOMP_parallel, ctypes.c_void_p).value


@cache
def _launcher(kernel: Callable[..., None]) -> Callable[..., bool]:
    @host_kernel(allocates=False)
    def launch(gomp_parallel: int, threads: int, shares: int, count: int, arguments: Any) -> Any:
        return _fork_and_join(kernel, gomp_parallel, threads, shares, count, arguments)

    return launch


@intrinsic  # type: ignore[untyped-decorator]
def _fork_and_join(
    typing: Context,
    kernel: types.Type,
    gomp_parallel: types.Type,
    threads: types.Type,
    shares: types.Type,
    count: types.Type,
    arguments: types.Type,
) -> tuple[Signature, Callable[..., ir.Value]]:
    """Returns whether the kernel raised an exception for any share."""
    call = kernel.get_call_type(typing, (types.intp, types.intp, *arguments), {})

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: ir.Value) -> ir.Value:
        _, address, threads, shares, count, arguments = args
        fields = [shares.type(0), cgutils.false_byte, shares, count, arguments]
        job = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, fields))
        work = _worker(context, builder.module, kernel.dispatcher.overloads[call.args], job.type)
        given = [work, job, builder.trunc(threads, _INT), _INT(0)]
        function = ir.FunctionType(ir.VoidType(), [value.type for value in given])
        builder.call(builder.inttoptr(address, function.as_pointer()), given)
        return cgutils.is_true(builder, builder.load(_field(builder, job, _FAILED)))

    return types.boolean(kernel, gomp_parallel, threads, shares, count, arguments), emit


def _worker(
    context: BaseContext, module: ir.Module, kernel: CompileResult, job_type: ir.Type
) -> ir.Function:
    """What each thread runs: it takes shares of the job until none is left."""
    context.add_linking_libs([kernel.library])
    work = ir.Function(module, ir.FunctionType(ir.VoidType(), [job_type]), "take_shares")
    work.linkage, (job,) = "internal", work.args
    builder, taking = ir.IRBuilder(work.append_basic_block()), work.append_basic_block()
    shares, count, given = (
        builder.load(_field(builder, job, field)) for field in (_SHARES, _COUNT, _ARGUMENTS)
    )
    builder.branch(taking)
    builder.position_at_end(taking)
    one = shares.type(1)
    share = builder.atomic_rmw("add", _field(builder, job, _NEXT_SHARE), one, "monotonic")
    with builder.if_then(builder.icmp_signed("<", share, shares)):
        edges = [
            builder.sdiv(builder.mul(count, x), shares) for x in (share, builder.add(share, one))
        ]
        status, _ = context.call_internal_no_propagate(
            builder,
            kernel.fndesc,
            kernel.signature,
            [*edges, *cgutils.unpack_tuple(builder, given)],
        )
        with builder.if_then(status.is_error):
            builder.store(cgutils.true_byte, _field(builder, job, _FAILED))
        builder.branch(taking)
    builder.ret_void()
    return work


def _field(builder: ir.IRBuilder, job: ir.Value, field: int) -> ir.Value:
    return cgutils.gep_inbounds(builder, job, 0, field)
