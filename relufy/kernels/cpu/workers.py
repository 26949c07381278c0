"""Calling compiled code by address, so that one thread team and one caller serve all loops and formats."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from relufy.numba_internals import (
    alloca_with_value,
    call_compiled,
    compile_for,
    unpack_tuple,
)

WORD = ir.IntType(64)
WORKER = ir.FunctionType(ir.VoidType(), [WORD, WORD])  # It takes an item and the address of its other arguments.


@intrinsic
def address_of(typing: Any, worker: Any, arguments: Any) -> Any:
    """Return the address by which `call_worker` calls `worker(item, *arguments)`, for arguments of those types."""
    compiled = compile_for(typing, worker, (types.intp, *arguments))

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        entry = ir.Function(builder.module, WORKER, builder.module.get_unique_name("worker"))
        entry.linkage, inside = "internal", ir.IRBuilder(entry.append_basic_block())
        values = inside.load(inside.inttoptr(entry.args[1], args[1].type.as_pointer()), typ=args[1].type)
        given = [entry.args[0], *unpack_tuple(inside, values)]
        call_compiled(context, inside, compiled, given)
        inside.ret_void()
        return builder.ptrtoint(entry, WORD)

    return types.intp(worker, arguments), build


@intrinsic
def on_stack(typing: Any, arguments: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(alloca_with_value(builder, args[0]), WORD)

    return types.intp(arguments), build


@intrinsic
def call_worker(typing: Any, worker: Any, item: Any, arguments: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], WORKER.as_pointer()), args[1:])

    return types.void(types.intp, types.intp, types.intp), build
