"""Models that were written for a GPU."""

import pathlib
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import converter
from converter import Input, to_trt
from converter.capture.make_fx import cuda_on_cpu
from tests.cases.case import Fn, Net
from tests.support import assert_matches

PLACED = {
    "keyword": lambda x: x + torch.arange(3, device="cuda"),
    "index": lambda x: x + torch.arange(3, device=0),
    "stored device": lambda x, device=torch.device("cuda:1"): x + torch.arange(3, device=device),  # noqa: B008
    "cuda()": lambda x: x.cuda(non_blocking=True) + torch.arange(3).cuda(x.get_device()),
    "to": lambda x: x.to("cuda:0", torch.float32) + torch.arange(3).to(device=torch.device("cuda")),
    "literal": lambda x: x + torch.tensor([0, 1, 2], device="cuda"),
    "type": lambda x: x + torch.arange(3).type(torch.cuda.FloatTensor).type("torch.cuda.LongTensor"),
    "pinned": lambda x: x + torch.arange(3).pin_memory().to(torch.cuda.current_device()),
    "synchronize": lambda x: (torch.cuda.synchronize(), torch.cuda.empty_cache(), x + torch.arange(3))[2],
    "device block": lambda x: torch.cuda.device(x.device).__enter__() or x + torch.arange(3),
}


@pytest.mark.parametrize("name", PLACED)
def test_a_model_may_name_cuda(name):
    m = to_trt(Fn(PLACED[name]).eval(), (3,))
    assert m.report.verification.shapes == 1
    assert m.simulate(torch.ones(3)).tolist() == [1, 2, 3]


def _warps(device):
    def fn(m, image):
        ys = torch.linspace(-1, 1, image.shape[2], device=device)
        xs = torch.linspace(-1, 1, image.shape[3]).to(device)
        grid = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)
        return F.grid_sample(image, grid + m.flow(image).permute(0, 2, 3, 1) / 4, align_corners=True)

    torch.manual_seed(0)
    return Net(fn, flow=nn.Conv2d(3, 2, 3, padding=1)).eval()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_grid_made_on_cuda(precision):
    m = to_trt(_warps("cuda"), Input(min=(1, 3, 4, 4), max=(2, 3, 8, 8)), precision=precision)
    assert_matches(m, _warps("cpu"), torch.randn(1, 3, 6, 8), tolerance=1e-4 if precision == "fp32" else 1e-2)
    converter.verify(m, _warps("cuda"), (1, 3, 6, 8))


class Mixed(nn.Module):
    def __init__(self, region):
        super().__init__()
        torch.manual_seed(0)
        self.region, self.conv, self.norm = region, nn.Conv1d(4, 8, 1), nn.BatchNorm1d(8)
        self.attention, self.head = nn.MultiheadAttention(8, 2), nn.Linear(8, 8)
        self.eval()

    def forward(self, x):
        with self.region(x):
            low = self.norm(self.conv(x)).transpose(1, 2)
            low = low + self.attention(low, low, low)[0]
            with torch.autocast(x.device.type, enabled=False):
                exact = self.head(low.float())
            return low, (low * 8).exp(), exact, low @ low.transpose(1, 2)


REGIONS = {
    "cuda": (torch.float16, lambda x: torch.autocast("cuda")),
    "bf16": (torch.bfloat16, lambda x: torch.amp.autocast(device_type="cuda", dtype=torch.bfloat16)),
    "its input's": (torch.float16, lambda x: torch.autocast(x.device.type)),
    "old name": (torch.float16, lambda x: torch.cuda.amp.autocast()),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", REGIONS)
def test_autocast_gives_the_dtypes_that_it_has_on_a_gpu(name):
    dtype, region = REGIONS[name]
    x = torch.randn(2, 4, 5, generator=torch.Generator().manual_seed(0)) * 3
    m = to_trt(Mixed(region), x)
    found = m.simulate(x)
    assert [t.dtype for t in found] == [dtype, torch.float32, torch.float32, dtype]
    assert found[1].max() > 65504 and found[1].isfinite().all()
    with torch.no_grad():
        want = Mixed(lambda x: torch.no_grad())(x)
    torch.testing.assert_close(found[2], want[2], rtol=0, atol=16 * torch.finfo(dtype).eps)
    assert not torch.is_autocast_enabled("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("name", REGIONS)
def test_autocast_on_the_cpu_is_like_the_real_one(name):
    model, x = Mixed(REGIONS[name][1]), torch.randn(2, 4, 5)
    if not x.to("cuda" if torch.cuda.is_available() else "cpu").is_cuda:
        pytest.skip("needs CUDA's own autocast")
    with torch.no_grad():
        with cuda_on_cpu.on_cpu():
            found = model(x)
        want = model.cuda()(x.cuda())
    assert [t.dtype for t in found] == [t.dtype for t in want]
    torch.testing.assert_close(found[2], want[2].cpu(), rtol=0, atol=0.1)


def test_a_region_without_autocast_stays_in_fp32():
    def fn(m, x):
        with torch.autocast("cuda", enabled=False):
            x = m.exact(x)
        return m.other(x)

    m = to_trt(Net(fn, exact=nn.Linear(8, 8), other=nn.Linear(8, 8)).eval(), (2, 8), precision="fp16")
    assert [kept.module for kept in m.report.kept] == ["exact"]


def test_the_casts_are_those_of_pytorchs_own_lists():
    header = (pathlib.Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    for macro, like in {"LOWER_PRECISION_FP": "linear", "FP32": "exp", "PROMOTE": "dot"}.items():
        names = re.findall(r"\n +_\((\w+)", header.split(f"#define AT_FORALL_{macro}(_)")[1].split("\n\n")[0])
        # These are reached through functions of other names.
        public = [n for n in names if not re.match(r"_|upsample_|grid_sampler|nll_loss2d", n)]
        assert (
            public
            and [n for n in public if cuda_on_cpu.AUTOCAST.get(n) is not cuda_on_cpu.AUTOCAST[like]] == []
        )


def test_autocast_for_the_cpu_is_refused():
    with pytest.raises(converter.ConversionError, match=r"test_devices(.|\n)*no autocast for the CPU"):
        to_trt(Mixed(lambda x: torch.autocast("cpu")), (2, 4, 5))
