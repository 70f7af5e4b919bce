import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from converter import ConversionWarning, Input, load, to_trt
from converter.capture.inputs.parse import read_inputs
from converter.cli import main
from converter.core.errors import InputError
from converter.passes.precision.calibration import samples

MODEL, SHAPE = nn.Linear(4, 3).eval(), (2, 4)
ROWS = torch.arange(20.0).reshape(5, 4)


class Two(nn.Module):
    def forward(self, x, ids, scale=1):
        return x * ids * scale


def read(data, model=MODEL, shape=SHAPE):
    return list(samples(data, read_inputs(model, shape)))


def rows(data, **given):
    return [(batch["input"][:, 0] / 4).int().tolist() for batch in read(data, **given)]


def test_a_loaders_batches_are_cut_to_size_and_lose_their_labels():
    loader = DataLoader(TensorDataset(ROWS, torch.zeros(5)), batch_size=3)
    with pytest.warns(ConversionWarning, match="Ignored as labels: entry 1") as caught:
        assert rows(loader) == [[0, 1], [2, 0], [3, 4]]
    assert len(caught) == 1


def test_generators_arrays_and_single_samples():
    assert rows(row.double().numpy() for row in ROWS[:2]) == [[0, 0], [1, 1]]
    assert rows(ROWS, shape=Input(min=(1, 4), max=(3, 4))) == [[0, 1, 2], [3, 4]]


def test_several_inputs_by_position_by_name_and_from_a_file(tmp_path):
    ids = torch.ones(5, 4, dtype=torch.int32)
    np.savez(tmp_path / "data.npz", ids=ids, x=ROWS)
    shape = {"x": SHAPE, "ids": Input(SHAPE, dtype=torch.int64), "scale": 2}
    for data in ([(ROWS, ids)], [{"ids": ids, "x": ROWS}], tmp_path / "data.npz", tmp_path):
        found = read(data, Two(), shape)
        assert [list(batch) for batch in found] == [["x", "ids"]] * 3
        assert torch.equal(found[1]["x"], ROWS[2:4]) and found[1]["ids"].dtype == torch.int64
    with pytest.raises(InputError, match="it has no 'ids'"):
        read([ROWS], Two(), shape)


def test_each_array_of_an_npz_is_an_item(tmp_path):
    np.savez(tmp_path / "data.npz", ROWS[:2], ROWS[3:])
    assert rows(str(tmp_path / "data.npz")) == [[0, 1], [3, 4]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "needs calibration data"),
        ([], "is empty"),
        ([ROWS[:0]], "is empty"),
        (
            [ROWS, torch.ones(2, 5)],
            r"item 1\): 'input' has shape \(2, 5\), but the model is converted for \(2, 4",
        ),
        ([torch.ones(2, 2, 4)], r"has shape \(2, 2, 4\)"),
        ([ROWS, ROWS / ROWS], r"item 1\): 'input' holds NaN"),
        ([ROWS.to(torch.uint8)], "has dtype uint8, but the model takes float32"),
        ([SHAPE], "must be a tensor"),
        ([ROWS * 0], "only zeros"),
        (100, "takes an iterable"),
        ("no such folder", "no calibration data at"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises(InputError, match=message):
        to_trt(MODEL, SHAPE, precision="int8", calibration=data)


def test_data_that_the_model_refuses():
    model, ids = nn.Sequential(nn.Embedding(5, 4), MODEL).eval(), torch.tensor([0, 4])
    with pytest.raises(InputError, match=r"On batch 2 .* aten.embedding fails in PyTorch"):
        to_trt(model, ids, precision="int8", calibration=[ids, ids + 1])


def test_bad_files(tmp_path):
    with pytest.raises(InputError, match="is empty"):
        read(tmp_path)
    np.save(tmp_path / "a.npy", np.array([{}], dtype=object))
    (tmp_path / "b.npz").write_bytes(b"PK\x03\x04 cut short")
    for name in ("a.npy", "b.npz"):
        with pytest.raises(InputError, match=f"{name} is not readable"):
            read(tmp_path / name)


def test_the_command_line(tmp_path, capsys):
    for index in range(3):
        np.save(tmp_path / f"{index}.npy", np.random.default_rng(index).normal(size=(3, 12, 12)))
    common = ["tests.passes.precision.models:Net", "-i", "2x3x12x12", "--precision", "int8"]
    assert main(["convert", *common, "-o", str(tmp_path / "out")]) == 1
    assert "--calibration" in capsys.readouterr().err
    common += ["--calibration", str(tmp_path), "--module-precision", "stem=fp32", "--io-dtype", "fp16"]
    assert main(["convert", *common, "--max-error", "0.1", "-o", str(tmp_path / "out")]) == 0
    report = load(tmp_path / "out").report
    assert "4 weights in int8" in report.quantized and report.inputs[0].startswith("x: float16")


def test_int4_does_not_take_noise_for_the_drift_of_its_inputs():
    class Noisy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(128, 128), torch.nn.Linear(128, 128)

        def forward(self, x):
            return self.second(self.first(x) + 3 * torch.randn_like(x))

    data = list(torch.randn(20, 64, 128))
    m = to_trt(Noisy().eval(), data[0], weight_only="int4", calibration=data)
    assert m.report.verification.distance < 0.08
