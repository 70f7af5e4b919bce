import numpy as np
import pytest
import torch

from converter import Input, to_trt
from converter.core.errors import CaptureError
from tests.cases.case import Fn
from tests.support import converts

TABLE = np.linspace(0, 1, 4, dtype=np.float32)


def written_in_place(a):
    b = a.copy()
    b[:, 0] = 0
    b[b < -0.5] = 2
    b *= 3
    return b


@pytest.mark.parametrize(
    "fn",
    [
        lambda a: TABLE * np.exp(-a) + a.max(axis=0),
        lambda a: np.stack([np.maximum(a, 0), np.where(a > 0, a, TABLE)], -1).reshape(-1, 8).T,
        lambda a: a[np.argsort(a[:, 0])][:1].astype(np.float32) @ np.eye(4, dtype=np.float32),
        lambda a: np.linalg.norm(a, axis=1) + np.zeros(a.shape[0], np.float32),
        lambda a: np.asarray(a) * 2 if isinstance(a, np.ndarray) and a.dtype == np.float32 else None,
        written_in_place,
    ],
)
def test_numpy_on_activations(fn):
    shapes = [Input(min=(1, 4), max=(9, 4))]
    converts(lambda x: torch.from_numpy(fn(x.sin().numpy())), torch.randn(3, 4), shapes=shapes)


def test_an_array_shares_its_tensors_memory():
    def fn(x):
        y = x + 1
        y.numpy()[0] = 7
        return y

    converts(fn, torch.randn(3))


def test_a_function_that_pytorch_lacks_is_named():
    model = Fn(lambda x: torch.tensor(np.unwrap(x.numpy()))).eval()
    with pytest.raises(CaptureError, match="has no unwrap"):
        to_trt(model, (5,))
    assert torch.from_numpy.__name__ == "from_numpy"


def test_a_ratio_of_sizes_that_never_changes_is_a_plain_number():
    model = Fn(lambda x: torch.add(x, x[:, :1], alpha=np.sqrt(x[:, :1].numel() / x.numel()))).eval()
    m, x = to_trt(model, Input(min=(1, 4), max=(40, 4))), torch.randn(7, 4)
    torch.testing.assert_close(m.simulate(x), x + x[:, :1] / 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
def test_a_tensor_stays_one_beside_a_numpy_number_that_follows_from_a_size(dtype):
    def scaled(x):
        root = np.sqrt(x.shape[0])
        return (x / root).softmax(-1), np.log(root) * x, x > root

    m, x = to_trt(Fn(scaled).eval(), Input(min=(1, 4), max=(40, 4), dtype=dtype)), torch.randn(7, 4) * 3
    torch.testing.assert_close(m.simulate(x.to(dtype)), scaled(x.to(dtype)))
