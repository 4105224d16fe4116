"""The conversion rules in exact integer arithmetic, sharing no code with the kernels or `.to`."""

import functools
from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class Format:
    """A float format. Codes are bit patterns without the sign, and so ordered by magnitude."""

    fraction: int
    bias: int
    max_code: int
    has_inf: bool = True
    has_negative_zero: bool = True

    @property
    def least_exponent(self):
        return 1 - self.bias - self.fraction


FORMATS = {
    torch.float16: Format(10, 15, 0x7BFF),
    torch.bfloat16: Format(7, 127, 0x7F7F),
    torch.float32: Format(23, 127, 0x7F7FFFFF),
    torch.float64: Format(52, 1023, 0x7FEFFFFFFFFFFFFF),
    torch.float8_e4m3fn: Format(3, 7, 0x7E, has_inf=False),
    torch.float8_e5m2: Format(2, 15, 0x7B),
    torch.float8_e4m3fnuz: Format(3, 8, 0x7F, has_inf=False, has_negative_zero=False),
    torch.float8_e5m2fnuz: Format(2, 16, 0x7F, has_inf=False, has_negative_zero=False),
}
FLOATS = list(FORMATS)
FLOAT8S = [dtype for dtype in FLOATS if dtype.itemsize == 1]
NARROW_FLOATS = [dtype for dtype in FLOATS if dtype.itemsize < 4]
INTEGERS = [getattr(torch, f"{kind}{size}") for kind in ("uint", "int") for size in (8, 16, 32, 64)]
DTYPES = [torch.bool, *INTEGERS, *FLOATS]
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_U = np.uint64
_POWERS = _U(1) << np.arange(64, dtype=_U)


def name(value):
    """Returns a dtype's name as a pytest id, and None for any other value."""
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else None


def bits(x):
    words = x.detach().resolve_neg().view(WORDS[x.element_size()]).cpu().reshape(-1).numpy()
    return words.view(f"u{x.element_size()}").astype(_U)


def from_bits(patterns, dtype, shape=(-1,)):
    words = np.asarray(patterns, dtype=_U).astype(f"u{dtype.itemsize}").view(f"i{dtype.itemsize}")
    return torch.from_numpy(words).clone().view(dtype).reshape(shape)


def gather(x, index):
    """Returns x[index], even for the dtypes that torch cannot index."""
    return x.view(WORDS[x.element_size()])[torch.as_tensor(index)].view(x.dtype)


@dataclass
class Exact:
    """Holds exact values: each is ±magnitude * 2^exponent, unless it is NaN or infinite."""

    negative: np.ndarray
    magnitude: np.ndarray
    exponent: np.ndarray
    nan: np.ndarray
    inf: np.ndarray


def _sign_bit(dtype):
    return _U(1 << (8 * dtype.itemsize - 1))


def _is_nan(patterns, dtype):
    f, sign = FORMATS[dtype], _sign_bit(dtype)
    return (patterns & ~sign) > f.max_code + f.has_inf if f.has_negative_zero else patterns == sign


def decode(x):
    patterns, sign = bits(x), _sign_bit(x.dtype)
    never = np.zeros(len(patterns), bool)
    negative = patterns >= sign if x.dtype.is_signed else never
    if x.dtype not in FORMATS:
        magnitude = np.where(negative, sign - (patterns & ~sign), patterns)
        return Exact(negative, magnitude, np.zeros(len(patterns), np.int64), never, never)
    f, code = FORMATS[x.dtype], patterns & ~sign
    binade = np.maximum(code >> _U(f.fraction), _U(1)) - _U(1)
    return Exact(
        negative,
        code - (binade << _U(f.fraction)),
        binade.astype(np.int64) + f.least_exponent,
        _is_nan(patterns, x.dtype),
        code == f.max_code + 1 if f.has_inf else never,
    )


def _bit_length(magnitude):
    return np.searchsorted(_POWERS, magnitude, side="right")


def _in_units(value, exponent, rounding):
    """Rounds |value| / 2^exponent to an integer. NumPy gives 0 for a shift past the width."""
    shift = exponent - value.exponent
    down, up = np.maximum(shift, 0).astype(_U), np.maximum(-shift, 0).astype(_U)
    whole = value.magnitude >> down
    rest = value.magnitude - (whole << down)
    if rounding == "nearest":
        half = _POWERS[np.clip(shift - 1, 0, 63)]
        whole += (shift <= 64) & ((rest > half) | ((rest == half) & (whole % _U(2) == 1)))
    elif rounding == "away":
        whole += rest > 0
    return whole << up


def _to_float(value, dtype, saturate, rounding):
    f, sign = FORMATS[dtype], _sign_bit(dtype)
    unit = np.maximum(
        value.exponent + _bit_length(value.magnitude) - 1 - f.fraction, f.least_exponent
    )
    binade = np.where(value.magnitude == 0, 0, unit - f.least_exponent).astype(_U)
    code = (binade << _U(f.fraction)) + _in_units(value, unit, rounding)
    too_large = (code > f.max_code) & ~value.nan & ~value.inf
    code[too_large | value.inf] = f.max_code + (f.has_inf and not saturate)
    code[value.negative & ((code != 0) | f.has_negative_zero)] |= sign
    code[value.nan] = sign - _U(f.has_negative_zero)
    return code, too_large | (value.inf & (not f.has_inf))


def _to_integer(value, dtype, clamp, rounding):
    info = torch.iinfo(dtype)
    whole = _in_units(value, 0, rounding)
    limit = np.where(value.negative, _U(-info.min), _U(info.max))
    outside = (whole > limit) | (_bit_length(value.magnitude) + value.exponent > 64) | value.inf
    if clamp:
        whole = np.where(outside, limit, whole)
    whole[value.nan] = 0
    return np.where(value.negative, ~whole + _U(1), whole), outside | value.nan


def product(x, scale, dtype):
    """Returns x * scale as a scaled cast to `dtype` computes it, before the conversion."""
    wide = any(d.itemsize == 8 or (d.itemsize == 4 and d in INTEGERS) for d in (x.dtype, dtype))
    scaling_dtype = torch.float64 if wide else torch.float32
    if not isinstance(scale, torch.Tensor):
        scale = torch.tensor(scale, dtype=torch.float64)
    with np.errstate(all="ignore"):
        return torch.from_numpy(
            np.asarray(cast(x, scaling_dtype).numpy() * cast(scale, scaling_dtype).numpy())
        )


def convert(x, dtype, overflow="default", scale=None, rounding="nearest"):
    """Returns the result on the CPU, and a flat mask of the elements that overflow="raise" refuses.

    `rounding` may be "toward_zero" or "away", which give a value's two neighbouring floats.
    """
    value = decode(x if scale is None else product(x, scale, dtype))
    if dtype == torch.bool:
        patterns = (value.magnitude != 0) | value.nan
        refused = np.zeros_like(patterns)
    elif dtype in FORMATS:
        patterns, refused = _to_float(value, dtype, overflow == "saturate", rounding)
    else:
        clamp = overflow == "saturate" or scale is not None or x.dtype in FORMATS
        rounding = "toward_zero" if scale is None else "nearest"
        patterns, refused = _to_integer(value, dtype, clamp, rounding)
    return from_bits(patterns, dtype, x.shape), refused


def cast(x, dtype, **options):
    return convert(x, dtype, **options)[0]


def shuffle(x, groups):
    channels = x.shape[1]
    n = channels // groups
    origin = [0] * channels
    for i in range(groups):
        for j in range(n):
            origin[j * groups + i] = i * n + j
    words = x.view(WORDS[x.element_size()]).cpu()
    return words[:, origin].view(x.dtype)


def cat_shuffle(parts, chunks=1):
    dtype = parts[0].dtype
    joined = torch.cat([part.view(WORDS[dtype.itemsize]).cpu() for part in parts], 1)
    return [x.view(dtype) for x in shuffle(joined, len(parts)).tensor_split(chunks, 1)]


def differs(got, expected):
    """Returns a flat mask of the elements whose bits differ, NaN payloads aside."""
    a, b = bits(got), bits(expected)
    wrong = a != b
    if got.dtype in FORMATS and wrong.any():
        wrong &= ~(_is_nan(a, got.dtype) & _is_nan(b, got.dtype))
    return wrong


def assert_same(got, expected, source=None, note=""):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), note
    wrong = np.flatnonzero(differs(got, expected))
    if len(wrong):
        shown = {"got": got, "expected": expected, "from": source}
        details = "; ".join(
            f"{label} {x.dtype} {[hex(b) for b in bits(x)[wrong[:4]]]}"
            for label, x in shown.items()
            if x is not None
        )
        raise AssertionError(f"{note} {len(wrong)} of {got.numel()} at {wrong[:4]}: {details}")


def _integer_edges():
    """Returns powers of two, every float format's ties above them, and the neighbours of both."""
    edges = {0, 248, 464, 61440, 65520}
    for power in range(65):
        edges.add(1 << power)
        for f in FORMATS.values():
            half = (1 << power) >> (f.fraction + 1)
            edges.update({(1 << power) + half, (1 << power) + 3 * half, (2 << power) - half})
    return sorted(
        {sign * (edge + step) for edge in edges for step in (-1, 0, 1) for sign in (1, -1)}
    )


def _float_edges():
    """Returns the ties of the narrower formats, subnormal ones too, and the ends of every range."""
    edges = [0.0, 0.5, 1.5, 2.5, np.inf, 5e-324, 2.0**-1022, np.finfo(np.float64).max]
    for dtype, f in FORMATS.items():
        if dtype == torch.float64:
            continue
        starts = range(0, f.max_code + 2, 1 << f.fraction)
        codes = {start + step for start in starts for step in range(-4, 4)}
        codes = [code for code in codes if 0 <= code <= f.max_code]
        value = decode(from_bits(codes, dtype))
        for fraction in (0, 0.5):
            edges.extend(np.ldexp(value.magnitude + fraction, value.exponent))
    for power in (7, 8, 15, 16, 31, 32, 63, 64):
        edges.extend(2.0**power + step for step in (-1.5, -1, -0.5, 0, 0.5, 1))
    return torch.tensor(edges, dtype=torch.float64)


@functools.cache
def samples(dtype):
    """Returns every pattern of an 8- or 16-bit dtype, or a wider one's edges and a random few."""
    generator = np.random.default_rng(0)
    width = 8 * dtype.itemsize
    if dtype == torch.bool:
        patterns = np.arange(2)
    elif width <= 16:
        patterns = np.arange(1 << width)
    else:
        random_words = generator.integers(0, 1 << width, 2000, dtype=_U)
        if dtype in FORMATS:
            ordinary = generator.normal(size=2000) * 2.0 ** generator.integers(-28, 66, 2000)
            codes = bits(cast(torch.cat([_float_edges(), torch.from_numpy(ordinary)]), dtype))
            codes = np.concatenate([codes - _U(1), codes, codes + _U(1)])
            edges = np.concatenate([codes, codes ^ _sign_bit(dtype)])
        else:
            edges = np.array([edge % (1 << width) for edge in _integer_edges()], dtype=_U)
            random_words = np.concatenate(
                [random_words, random_words >> generator.integers(0, width, 2000, dtype=_U)]
            )
        patterns = np.unique(np.concatenate([edges, random_words]))
    # The patterns are shuffled, so that every vector lane gets both special and ordinary values.
    return from_bits(generator.permutation(np.resize(patterns, max(len(patterns), 1031))), dtype)


def draw(dtype, shape, seed=0):
    """Returns a tensor of random choices from `samples`."""
    pool = samples(dtype)
    count = int(np.prod(shape, dtype=np.int64))
    return gather(pool, np.random.default_rng(seed).integers(0, len(pool), count)).reshape(shape)
