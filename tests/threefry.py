"""The hash behind every random draw, as one compiled function that XLA calls. No bit changes.

For a CPU, JAX traces and XLA compiles the hash anew for each draw in a program. That is a third of
the time that a training takes to compile with quick options, and two thirds with the default ones.
"""

import ctypes
import functools

import jax
import llvmlite.binding as llvm
import numpy as np
from jax.extend.random import threefry2x32_p
from jax.interpreters import mlir
from jaxlib.mlir.dialects import stablehlo

_NAME = "tests_threefry2x32"
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
# The numbers after `i64` are offsets in the structs of jaxlib/include/xla/ffi/api/c_api.h. A call
# frame with an extension asks for the handler's version of that interface, which is 0.3.
_HANDLER = """
define internal ptr @field(ptr %struct, i64 %offset) alwaysinline {{
  %address = getelementptr i8, ptr %struct, i64 %offset
  %value = load ptr, ptr %address
  ret ptr %value
}}
define internal ptr @entry(ptr %buffers, i64 %number, i32 %index) alwaysinline {{
  %offset = mul i64 %number, 8
  %buffer = call ptr @field(ptr %buffers, i64 %offset)
  %data = call ptr @field(ptr %buffer, i64 24)
  %address = getelementptr i32, ptr %data, i32 %index
  ret ptr %address
}}
define ptr @handler(ptr %frame) {{
  %extension = call ptr @field(ptr %frame, i64 8)
  %is_call = icmp eq ptr %extension, null
  br i1 %is_call, label %start, label %describe
describe:
  %metadata = call ptr @field(ptr %extension, i64 24)
  %version = getelementptr i8, ptr %metadata, i64 24
  store [3 x i32] [i32 0, i32 3, i32 0], ptr %version
  ret ptr null
start:
  %arguments = call ptr @field(ptr %frame, i64 72)
  %results = call ptr @field(ptr %frame, i64 112)
  %size.at = call ptr @entry(ptr %arguments, i64 4, i32 0)
  %size = load i32, ptr %size.at
  br label %test
test:
  %index = phi i32 [0, %start], [%next, %hash]
  %has_more = icmp ult i32 %index, %size
  br i1 %has_more, label %hash, label %done
hash:
  {hash}
  %next = add i32 %index, 1
  br label %test
done:
  ret ptr null
}}
declare i32 @llvm.fshl.i32(i32, i32, i32)
"""


@functools.cache
def install():
    """The result holds the machine code."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine()
    module = llvm.parse_assembly(_HANDLER.format(hash="\n".join(_hash_lines())))
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    builder.getModulePassManager().run(module, builder)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    handler = jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(engine.get_function_address("handler")))
    jax.ffi.register_ffi_target(_NAME, handler, platform="cpu")
    mlir.register_lowering(threefry2x32_p, _lower, platform="cpu")
    return engine


def _hash_lines():
    lines = []

    def let(expression):
        lines.append(f"%v{len(lines)} = {expression}")
        return f"%v{len(lines) - 1}"

    def entry(buffers, number):
        return let(f"call ptr @entry(ptr %{buffers}, i64 {number}, i32 %index)")

    def add(*terms):
        return functools.reduce(lambda x, y: let(f"add i32 {x}, {y}"), terms)

    *keys, x, y = (let(f"load i32, ptr {entry('arguments', k)}") for k in range(4))
    keys.append(let(f"xor i32 {let(f'xor i32 {keys[0]}, {keys[1]}')}, {0x1BD11BDA}"))
    x, y = add(x, keys[0]), add(y, keys[1])
    for turn in range(20):
        x = add(x, y)
        y = let(f"call i32 @llvm.fshl.i32(i32 {y}, i32 {y}, i32 {_ROTATIONS[turn % 8]})")
        y = let(f"xor i32 {x}, {y}")
        if turn % 4 == 3:
            group = turn // 4 + 1
            x, y = add(x, keys[group % 3]), add(y, keys[(group + 1) % 3], group)
    stores = [f"store i32 {word}, ptr {entry('results', k)}" for k, word in enumerate((x, y))]
    return lines + stores


def _lower(context, *words):
    like = context.avals_out[0]
    kind = mlir.ir.RankedTensorType.get(like.shape, mlir.dtype_to_ir_type(like.dtype))
    words = [stablehlo.broadcast_in_dim(kind, x, range(x.type.rank)) for x in words]
    size = np.uint32(like.size)
    context = context.replace(avals_in=[like] * 4 + [jax.typeof(size)])
    return jax.ffi.ffi_lowering(_NAME)(context, *words, mlir.ir_constant(size))
