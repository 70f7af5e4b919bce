import pytest
import torch

from converter import Input
from tests.backend.lowering.ops.values import FLOATS, INTEGERS, agrees, integers, pairs
from tests.support import OLDER_TORCH


@pytest.mark.parametrize(
    "op",
    [
        "add",
        "sub",
        "rsub",
        "mul",
        "div",
        "maximum",
        "minimum",
        "fmax",
        "fmin",
        "hypot",
        "pow",
        "nextafter",
        "atan2",
        "logaddexp",
        "xlogy",
        "heaviside",
    ],
)
def test_every_pair_of_floats(op):
    agrees(getattr(torch, op), *pairs(FLOATS))


def test_copysign_tells_zero_from_minus_zero():
    agrees(torch.copysign, FLOATS[:, None], FLOATS[:-1])


def test_float_remainders_are_exact():
    x, y = pairs(
        torch.cat([FLOATS[FLOATS.abs() != 1e-20], torch.randn(40) * 10.0 ** torch.arange(-8, 12, 0.5)])
    )
    agrees(lambda x, y: (x % y, x.fmod(y), x % 1, x % -4, x.fmod(0.1), 7.5 % x, x % 0), x, y, rtol=0, atol=0)


def test_float_division_rounds_as_python_does():
    agrees(
        lambda x, y: (x // y, x // 0.1, x.div(y, rounding_mode="trunc")),
        *pairs(FLOATS[FLOATS.abs() != 1e-20]),
    )


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_and_keep_pytorchs_signs(dtype):
    def function(x, y):
        division = x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x / y, x % 3, x // 2, 100 // y
        rest = x + y, x.sub(y, alpha=3), x * y, -x, x.abs(), x.sign(), x.maximum(y), x.clamp(2, 50)
        return *division, *rest, (x + y) // 2, (x * y).float(), (x - y) > 5

    x = integers(dtype)
    agrees(function, x[:, None], x[x != 0])


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_integer_powers_are_exact(dtype):
    base, exponent = (
        torch.arange(-3, 4, dtype=dtype)[:, None],
        torch.tensor([-3, -2, 0, 1, 5, 19, 39], dtype=dtype),
    )
    agrees(lambda x, n: (x**n, x**0, x**1, x**2, x**17, 2**n, x**0.5, 1.5**n), base, exponent)


def test_common_divisors_and_multiples():
    fibonacci = torch.tensor([4660046610375530309, 7540113804746346429])
    agrees(torch.gcd, *pairs(torch.cat([integers(torch.int64), fibonacci])))
    agrees(torch.lcm, *pairs(torch.arange(-6, 13, dtype=torch.int32)))


def test_powers_by_a_number():
    agrees(lambda x: [x**n for n in (0, 1, 2, 3, 4, 5, 0.5, -0.5, -1, -2, -3, 1.7)] + [2**x], FLOATS)


def test_type_promotion():
    def function(*tensors):
        flag, byte, _, long, half, single = tensors
        mixed = [a * b for a in tensors for b in tensors]
        ranks = byte + long[0], half + single[0], long + single[0], flag + long[0], half[0] * long
        return (
            *mixed,
            *ranks,
            flag + flag,
            flag + 1,
            flag * 0.5,
            byte + 200,
            long + 0.5,
            flag.add(long, alpha=3),
        )

    dtypes = (torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32)
    agrees(function, *(torch.tensor([0, 1, 7, 100]).to(dtype) for dtype in dtypes))


def test_clamp_keeps_nan():
    def function(x, y):
        by_numbers = x.clamp(-1, 2), x.clamp(min=0), x.clamp(max=0), x.clamp(3, 1), x.clamp_min(torch.nan)
        if not OLDER_TORCH:  # whose `clamp` ignores a bound of NaN, unlike its `clamp_min`
            by_numbers += (x.clamp(min=torch.nan),)
        return *by_numbers, x.clamp(min=y), x.clamp(y, y + 1), x.clamp_max(y)

    agrees(function, *pairs(FLOATS))


def test_fused_forms():
    def function(a, b, c):
        return a.addcmul(b, c, value=2), a.addcdiv(b, c), a.lerp(b, c), a.lerp(b, 0.2), a.lerp(b, 1)

    agrees(function, torch.randn(3, 4), torch.randn(4), torch.rand(3, 1) + 0.1, atol=1e-6)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
def test_rank_zero_and_empty(shape):
    agrees(lambda x: (x + 1, x % 0.3, x**0, x.clamp(0, 1), x.long() & 5, x.erfc()), torch.rand(shape))


def test_sizes_as_operands():
    def function(x):
        n = x.shape[0]
        return x * n, n / x, x % n, x**n, x.clamp(max=n), x.add(x, alpha=n), x < n, x * n**-0.5, x.long() // n

    shapes = [Input(min=(1, 3), max=(9, 3))]
    more = [(torch.rand(n, 3) * 9,) for n in (1, 9)]
    agrees(function, torch.rand(4, 3) * 9, shapes=shapes, more=more)
