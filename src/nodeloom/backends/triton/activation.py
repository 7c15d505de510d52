"""Fused bias, activation and dropout. The dropout mask is bit-identical to the CPU's."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nodeloom.backends.device import launch_kernel
from nodeloom.backends.numba.activation import ELU_SLOPE

Key = int | Tensor  # kernels read it from device memory, where it can change between replays of a CUDA graph

VALUES_PER_PROGRAM = 1024


def activate(x: Tensor, bias: Tensor | None, negative_slope: float, rate: float, key: Key) -> Tensor:
    bias = None if bias is None else bias.expand(x.shape[1])
    return launch_elementwise(activation_forward_kernel, x, bias, negative_slope, rate, key)


def activate_backward(y: Tensor | None, gradients: Tensor, negative_slope: float, rate: float, key: Key) -> Tensor:
    return launch_elementwise(activation_backward_kernel, gradients, y, negative_slope, rate, key)


def launch_elementwise(kernel, x: Tensor, other: Tensor | None, negative_slope: float, rate: float, key: Key) -> Tensor:
    out = x.new_empty(x.shape)
    other = None if other is None else other.contiguous()
    key = key if isinstance(key, Tensor) else torch.full((), wrap_to_int32(key), dtype=torch.int64, device=x.device)
    scalars = len(x), key, wrap_to_int32(int(rate * 2**32)), 1 / (1 - rate)
    constants = {"NEGATIVE_SLOPE": negative_slope, "IS_ELU": negative_slope == ELU_SLOPE, "WIDTH": x.shape[1]}
    grid = (-(-x.numel() // VALUES_PER_PROGRAM),)
    launch_kernel(kernel, grid, x.contiguous(), other, out, *scalars, **constants, LANES=VALUES_PER_PROGRAM)
    return out


def wrap_to_int32(number: int) -> int:
    """Return the low 32 bits as a signed integer. Triton would recompile for a value that needs a wider type."""
    return (number + 2**31) % 2**32 - 2**31


@triton.jit
def get_offsets_and_dropout(out, row_count, key, threshold, scale, WIDTH: tl.constexpr, LANES: tl.constexpr):
    """Return this program's element offsets, their bounds mask, and each element's dropout factor."""
    offsets = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    bits = (offsets.to(tl.uint32) + tl.load(key).to(tl.uint32)) * 0x9E3779B1
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    factor = tl.where(bits >= threshold.to(tl.uint32), tl.full((), scale, out.dtype.element_ty), 0)
    return offsets, offsets < row_count.to(tl.int64) * WIDTH, factor


@triton.jit(do_not_specialize=["row_count", "key", "threshold"])
def activation_forward_kernel(
    x, bias, out, row_count, key, threshold, scale: tl.float64,
    NEGATIVE_SLOPE: tl.constexpr, IS_ELU: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    offsets, mask, factor = get_offsets_and_dropout(out, row_count, key, threshold, scale, WIDTH, LANES)
    value = tl.load(x + offsets, mask)
    if bias is not None:
        value += tl.load(bias + offsets % WIDTH)
    negative_value = tl.exp(value) - 1 if IS_ELU else value * NEGATIVE_SLOPE
    tl.store(out + offsets, tl.where(value < 0, negative_value, value) * factor, mask)


@triton.jit(do_not_specialize=["row_count", "key", "threshold"])
def activation_backward_kernel(
    gradients, y, out, row_count, key, threshold, scale: tl.float64,
    NEGATIVE_SLOPE: tl.constexpr, IS_ELU: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    offsets, mask, factor = get_offsets_and_dropout(out, row_count, key, threshold, scale, WIDTH, LANES)
    if y is not None:  # the output, which is 0 where it was dropped
        value = tl.load(y + offsets, mask)
        factor = tl.where(value > 0, factor, factor + value if IS_ELU else factor * NEGATIVE_SLOPE)
    tl.store(out + offsets, tl.load(gradients + offsets, mask) * factor, mask)
