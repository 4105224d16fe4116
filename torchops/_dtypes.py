"""The supported dtypes, their names in the kernels' sources, and helpers that classify them."""

import torch

CPP_NAMES: dict[torch.dtype, str] = {
    torch.bool: "b8",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.float8_e4m3fn: "e4m3fn",
    torch.float8_e5m2: "e5m2",
    torch.float8_e4m3fnuz: "e4m3fnuz",
    torch.float8_e5m2fnuz: "e5m2fnuz",
}
DTYPES = tuple(CPP_NAMES)
# These are the floats that torch does arithmetic on, which leaves out float8.
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# Quantised tensors use two more dtypes. A kernel sees them as bytes, with no arithmetic or cast.
FLOAT4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
STORAGE_ONLY = (FLOAT4, E8M0)
STORED_AS = CPP_NAMES | dict.fromkeys(STORAGE_ONLY, "u8")


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_narrow_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize < 4


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def compute_type(dtype: torch.dtype) -> torch.dtype:
    """The type that arithmetic on `dtype` is done in."""
    return torch.float32 if is_narrow_float(dtype) else dtype


def wrap(value: int, dtype: torch.dtype) -> int:
    """`value` modulo the range of an integer dtype."""
    info = torch.iinfo(dtype)
    return (value - info.min) % (1 << info.bits) + info.min
