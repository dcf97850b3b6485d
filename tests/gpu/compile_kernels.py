"""Compile the kernels to machine code for an H100, which needs no GPU, and print their PTX."""

import triton
from triton.backends.compiler import GPUTarget

from eexit.serving.engines.cuda import kernels

EXIT_TYPES = "*i64 *i64 *fp32 *fp32 *fp32 *fp64 *fp64 *fp32 *fp64 *i8 *fp32 *fp64 *i64"
MOVE_TYPES = "*bf16 *bf16 *i64 *i64 i32 i32 i32"


def ptx(kernel, types, *values, warps=8):
    types = types.split()
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(values), strict=True))
    constants = dict(zip(kernel.arg_names[len(types) :], values, strict=True))
    source = triton.compiler.ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps})
    assert compiled.asm["cubin"]
    return compiled.asm["ptx"]


if __name__ == "__main__":
    print(ptx(kernels.exit_test, EXIT_TYPES, 2, 2, 1536, 2048, 0.3, False, True))
    print(ptx(kernels.exit_test, EXIT_TYPES, 1000, 1024, 0, 0, 0.0, True, True))
    print(ptx(kernels.exit_test, EXIT_TYPES, 77, 128, 1536, 64, 0.3, False, False))
    print(ptx(kernels.send_values, "*i64 *fp32 *fp32", warps=4))
    for to_bank in (False, True):
        print(ptx(kernels.move_rows, MOVE_TYPES, to_bank, 4096, warps=4))
