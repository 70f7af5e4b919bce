import torch

from tests.backend.lowering.ops.exact import at_every_size, exactly, numbers
from tests.support import converts


def made(x):
    n = x.shape[0]
    return (
        *(torch.zeros(n, 2), torch.ones(n, dtype=torch.bool), torch.full((2, n), 7), torch.full((2,), n)),
        *(torch.zeros_like(x), torch.ones_like(x, dtype=torch.uint8), torch.full_like(x, n / 2)),
        *(x.new_zeros(n), x.new_ones((), dtype=torch.int32), x.new_full((n,), 2**40, dtype=torch.int64)),
        *(torch.arange(n), torch.arange(2, n + 2, dtype=torch.float32), torch.arange(n, -1, -2)),
        *(torch.arange(0, n, 3), torch.arange(0.0, n), torch.arange(0, n, 0.5), torch.arange(1 - n, n)),
        *(torch.scalar_tensor(n), torch.tensor(n), torch.eye(n), torch.eye(2, n, dtype=torch.bool)),
        torch.empty_like(x).fill_(x[0, 0]),
        torch.empty(n, 3, dtype=torch.int32).copy_(x[0] / 3),
    )


def test_fixed_sizes():
    exactly(made, numbers(4, 3))


def test_dynamic_sizes():
    at_every_size(made, lambda n: [numbers(n, 3)], [1, 4, 7])


def test_linspace_over_a_dynamic_size():
    def f(x):
        return torch.linspace(-1, 1, x.shape[0]), torch.linspace(0, x.shape[0] - 1, 5)

    at_every_size(f, lambda n: [numbers(n)], [1, 2, 7, 10], tolerance=1e-6)


def test_linspace_between_tensors():
    def f(x):
        return torch.linspace(x[0], x[1], 7), torch.linspace(x[0], 1, 1), torch.logspace(0, x[1], 4, base=2)

    converts(f, torch.tensor([-1.5, 3.0]), tolerance=1e-6)
