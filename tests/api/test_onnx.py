"""ONNX files as models, and rewritten graphs as ONNX files."""

import json
import shutil
import sys

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import converter
from converter import Input, UnsupportedError, VerificationError, check, load, to_trt, trace, verify
from converter.cli import main
from converter.core.errors import FormatError, InputError


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 3, stride=2)
        )
        self.norm, self.head = nn.LayerNorm(64), nn.Linear(64, 5)

    def forward(self, image):
        pooled = self.features(image).relu().mean((2, 3))
        return self.head(self.norm(pooled)), pooled + torch.arange(64, device=image.device)


BATCH = Input(min=(1, 3, 12, 12), opt=(2, 3, 12, 12), max=(4, 3, 12, 12))


def export(model, path, dynamic=True, **options):
    shapes = ({0: torch.export.Dim("batch", min=1, max=4)},) if dynamic else None
    torch.onnx.export(
        model, (torch.randn(2, 3, 12, 12),), path, dynamic_shapes=shapes, verbose=False, **options
    )
    return path


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return Net().eval()


@pytest.fixture(scope="module")
def exported(net, tmp_path_factory):
    """With a dynamic batch, and its weights in a second file."""
    path = tmp_path_factory.mktemp("onnx") / "net.onnx"
    return export(net, path, external_data=True, output_names=["logits", "pooled"])


@pytest.fixture
def written(tmp_path):
    def write(signature, body, weights="", functions="", opset=19):
        header = f'<ir_version: 10, opset_import: ["" : {opset}, "my" : 1]>'
        text = f"{header} g {signature} {weights and f'<{weights}>'} {{ {body} }} {functions}"
        onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return write


def test_a_file_gets_the_same_report_files_and_runtime(net, exported, tmp_path, fake_gpu):
    m, x = to_trt(exported, BATCH), torch.randn(3, 3, 12, 12)
    assert m.report.inputs == ("image: float32 (batch=1..4, 3, 12, 12)",)
    assert m.report.outputs[0] == "logits: float32 (batch=1..4, 5)"
    assert (m.report.model, m.report.precision) == ("net.onnx", "fp32")
    assert (m.report.verification.reference, m.report.verification.shapes) == ("ONNX Runtime", 4)
    m.save(tmp_path, simulation=True)
    for got in (m(x), m(image=x), load(tmp_path).simulate(x)):
        torch.testing.assert_close(got, net(x), atol=1e-4, rtol=1e-4)
    from converter import runtime

    with runtime.load(tmp_path) as runner:
        np.testing.assert_allclose(runner.run({"image": x.numpy()})["logits"], net(x)[0].detach(), atol=1e-4)


@pytest.mark.parametrize(("precision", "least", "most"), [("fp16", 1e-5, 5e-3), ("bf16", 1e-3, 5e-2)])
def test_half_precision(net, exported, precision, least, most):
    m, x = to_trt(exported, (2, 3, 12, 12), precision=precision), torch.randn(2, 3, 12, 12)
    logits = m.simulate(x)[0]
    assert (logits.dtype, m.report.precision) == (torch.float32, precision)
    assert least < (logits - net(x)[0]).abs().max() < most
    assert m.report.weight_bytes < 0.7 * sum(4 * p.numel() for p in net.parameters())


def test_half_precision_spares_large_constants_and_sizes(written):
    path = written(
        "(float[1,2049] x, float[1,1] w) => (float[1,2049] y, int64[2] n)",
        "p = MatMul(w, x) y = Add(p, big) s = Shape(p) f = Cast<to=1>(s) g = Mul(f, one) n = Cast<to=7>(g)",
        "float big = {-1e9}, float one = {1}",
    )
    y, n = to_trt(path, precision="fp16").simulate(torch.randn(1, 2049), torch.ones(1, 1))
    assert y.isfinite().all() and n.tolist() == [1, 2049]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_verification_notices_other_weights(exported, tmp_path, precision):
    m, other = to_trt(exported, (2, 3, 12, 12), precision=precision, verify=False), onnx.load(exported)
    assert verify(m, exported, (2, 3, 12, 12)).reference == "ONNX Runtime"
    weight = next(tensor for tensor in other.graph.initializer if tensor.name == "head.weight")
    weight.raw_data = (onnx.numpy_helper.to_array(weight) * 1.05).tobytes()
    onnx.save(other, tmp_path / "other.onnx")
    with pytest.raises(VerificationError, match="ONNX Runtime gives"):
        verify(m, tmp_path / "other.onnx", (2, 3, 12, 12))


def test_verification_notices_where_the_parser_misreads_onnx(written):
    with pytest.raises(VerificationError):
        to_trt(written("(float[3,3] x) => (float[3,3] y)", "y = Trilu(x)"))


def test_without_onnx_runtime_the_reference_evaluator_checks(exported, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    m = to_trt(exported, (1, 3, 12, 12), precision="fp16")
    assert m.report.verification.reference == "ONNX's reference evaluator"


def test_fixed_shapes_and_dtypes_come_from_the_file(written):
    path = written(
        '(int64[2] "input.1", float16[n] scale) => (float16[2] y)',
        'y = Gather(scale, "input.1")',
    )
    for shapes in ({"scale": (3,)}, [(2,), (3,)], [Input((3,), name="scale")]):
        m = to_trt(path, shapes, verify=False)
        assert [(b.name, b.dtype) for b in m.engines[0].inputs] == [
            ("input.1", "int64"),
            ("scale", "float16"),
        ]
    assert m.simulate(torch.tensor([2, 0]), torch.tensor([1, 2, 3]).half()).tolist() == [3, 1]
    assert to_trt(path, {"scale": (3,)}).report.precision == "fp16"
    with pytest.raises(InputError, match="already in fp16"):
        to_trt(path, {"scale": (3,)}, precision="fp32")


def test_attention_builds_as_either_exporter_writes_it(written):
    signature = "(float[2,4,12,16] x, float[2,1,12,12] mask) => (float[2,4,12,16] y)"
    assert to_trt(
        written(signature, "k = Tanh(x) y = Attention(x, k, x, mask)", opset=23)
    ).report.verification
    with pytest.raises(UnsupportedError, match="query is also its key"):
        to_trt(written(signature, "k = Identity(x) y = Attention(x, k, x, mask)", opset=23))
    body = """k = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, k) m = Add(s, mask) p = Softmax(m)
        bad = IsNaN(p) safe = Where(bad, zero, p) y = MatMul(safe, x)"""
    assert to_trt(written(signature, body, "float zero = {0}"), precision="fp16").report.verification


def test_a_range_that_the_file_cannot_run(written):
    path = written("(float[n] x) => (float[2,2] y)", "y = Reshape(x, shape)", "int64[2] shape = {2, 2}")
    with pytest.raises(InputError, match=r"fails in ONNX Runtime itself.*x: \(8,\)"):
        to_trt(path, Input(min=(4,), opt=(4,), max=(8,)))


def test_a_quantized_file(written):
    path = written(
        "(float[64,2] x) => (float[64,2] y)",
        "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) "
        "k = DequantizeLinear(w, s, z) y = MatMul(d, k)",
        "float s = {0.05}, int8 z = {0}, int8[2,2] w = {10, -20, 30, 40}",
    )
    y = to_trt(path).simulate(torch.full((64, 2), 0.51))
    torch.testing.assert_close(y[0], torch.tensor([1.0, 0.5]))


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        (None, {}, r"dynamic shape.*Input\(min=\(1, 3, 12, 12\)"),
        ((1, 3, 16, 12), {}, "declares the input 'image'"),
        ({"x": (1, 3, 12, 12)}, {}, "which are 'image'"),
        ([(1, 3, 12, 12)] * 2, {}, "which are 'image'"),
        (torch.zeros(1, 3, 12, 12).half(), {}, "as float32, not float16"),
        (BATCH, {"fallback": True}, "fallback= does not apply"),
        (BATCH, {"memory_budget": "1MiB"}, "memory_budget= does not apply.*convert the PyTorch model"),
        (BATCH, {"precision": "int8"}, "does not apply.*Convert the PyTorch model"),
        (BATCH, {"precision": "int8", "calibration": [torch.ones(1)]}, "does not apply"),
    ],
)
def test_shapes_and_options_that_do_not_fit(exported, shapes, options, message):
    with pytest.raises(InputError, match=message):
        to_trt(exported, shapes, **options)


def test_every_unsupported_node_is_named_at_once(written):
    path = written(
        "(float[2,2,2,2] x, int64[1,1] i) => (float[2,2] a, float[2,2,2,2] e, float[2,2,1,1] p, float[4] r)",
        """a = Det(x) b = my.Relu(x) c = my.Local(x) u = Slice(x, zero, one, zero)
        d = ScatterND<reduction="add">(x, i, u) f = Sum(b, c) e = Add(d, f)
        p, at = MaxPool<kernel_shape=[2,2]>(d) r = Relu<plugin_namespace="x">(four)""",
        "int64[1] zero = {0}, int64[1] one = {1}, float[4] four = {1, 2, 3, 4}",
        '<domain: "my", opset_import: ["" : 19, "my" : 1]> Local (a) => (b) { b = my.Inner(a) }',
    )
    found = check(path)
    assert [op.op for op in found.unsupported] == [
        "Det",
        "my.Relu",
        "ScatterND",
        "MaxPool",
        "Relu",
        "my.Inner",
    ]
    with pytest.raises(UnsupportedError, match="convert the PyTorch model itself") as caught:
        to_trt(path)
    assert caught.value.unsupported == found.unsupported


@pytest.mark.parametrize(
    ("signature", "body", "op"),
    [
        ("(float[4] x) => (int64[1,n] y)", "y = NonZero(x)", "NonZero"),
        ("(float[4] x, int64[2] s) => (float[a,b] y)", "y = Reshape(x, s)", "Reshape"),
        (
            "(int64[4] x) => (int64[n] y)",
            "m = ReduceMax<keepdims=0>(x) k = Constant<value_int=1>() y = Range(k, m, k)",
            "Range",
        ),
    ],
)
def test_shapes_that_depend_on_data_are_refused(written, signature, body, op):
    (found,) = check(written(signature, body)).unsupported
    assert found.op == op and "depends on the values" in found.reason


def test_damaged_files(exported, tmp_path, written):
    whole, path = onnx.load(exported).SerializeToString(), tmp_path / "bad.onnx"
    short = onnx.load(exported)
    short.graph.initializer[0].raw_data = short.graph.initializer[0].raw_data[:-4]
    for data in (b"", b"<html>Not found</html>", whole[: len(whole) // 2], short.SerializeToString()):
        path.write_bytes(data)
        with pytest.raises(FormatError, match=r"bad\.onnx is damaged"):
            to_trt(path, BATCH)
    with pytest.raises(FormatError, match="nothing computes 'ghost'"):
        to_trt(written("(float[4] x) => (float[4] y)", "y = Add(x, ghost)"))
    with pytest.raises(InputError, match=r"Cannot read .*absent\.onnx"):
        to_trt(tmp_path / "absent.onnx")
    torch.save({}, path)
    with pytest.raises(InputError, match="PyTorch checkpoint"):
        to_trt(path)


def test_missing_and_truncated_external_weights(exported, tmp_path):
    path = shutil.copy(exported, tmp_path)
    with pytest.raises(FormatError, match=r"net\.onnx\.data, which is missing"):
        to_trt(path, BATCH)
    (tmp_path / "net.onnx.data").write_bytes(exported.with_suffix(".onnx.data").read_bytes()[:-8])
    with pytest.raises(FormatError, match=r"net\.onnx\.data, which is truncated"):
        to_trt(path, BATCH)


def test_the_command_line(exported, written, tmp_path, capsys):
    out = tmp_path / "out"
    assert main(["convert", str(exported), "-i", "1..4x3x12x12", "--precision", "fp16", "-o", str(out)]) == 0
    assert "matches ONNX Runtime" in capsys.readouterr().out and (out / "model.plan").exists()
    assert main(["check", str(written("(float[2,2] x) => (float y)", "y = Det(x)")), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["unsupported"][0]["op"] == "Det"


REWRITES = {
    "trace": lambda net, shapes: (trace(net, shapes), net),
    "split_conv": lambda net, shapes: (
        converter.split_conv(net, shapes, "features.3", parts=2, by="rows"),
        net,
    ),
    "replace_op": lambda net, shapes: (
        converter.replace_op(net, shapes, torch.ops.aten.relu, torch.tanh),
        None,
    ),
}


@pytest.mark.parametrize(("rewrite", "dynamic"), [("trace", False), *((name, True) for name in REWRITES)])
def test_a_rewritten_graph_exports_to_onnx(net, tmp_path, rewrite, dynamic):
    graph, original = REWRITES[rewrite](net, BATCH if dynamic else (2, 3, 12, 12))
    path = export(graph, tmp_path / "out.onnx", dynamic)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for batch in (1, 3, 4) if dynamic else (2,):
        x = torch.randn(batch, 3, 12, 12)
        got = tuple(map(torch.from_numpy, session.run(None, {"image": x.numpy()})))
        torch.testing.assert_close(got, (original or graph)(x), atol=1e-4, rtol=1e-4)
    kinds = [node.op_type for node in onnx.load(path).graph.node]
    assert kinds.count("Conv") == 2 + (rewrite == "split_conv")
    assert ("Tanh" in kinds) == (rewrite == "replace_op")


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resizing_a_large_image_is_no_false_alarm(written, mode):
    path = written(
        "(float[1,1,540,1920] x) => (float[1,1,667,1500] y)",
        f'y = Resize<mode="{mode}">(x, , , sizes)',
        "int64[4] sizes = {1, 1, 667, 1500}",
    )
    assert to_trt(path).report.verification.error < 1e-3


@pytest.mark.parametrize("rows", [300, Input(min=(1, 50), max=(300, 50))])
def test_random_nodes_draw_from_the_seed(rows, tmp_path):
    text = """<ir_version: 9, opset_import: ["": 18]>
    noise (float[n, 50] x) => (float[n, 50] y, float[n, 50] u) {
        z = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
        y = Add(x, z)
        u = RandomUniformLike<low = -1.0, high = 5.0>(x)
    }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "noise.onnx")
    m, x = to_trt(path, (300, 50) if rows == 300 else rows, verify=False), torch.zeros(300, 50)
    assert m.report.seeded and not m.report.draws
    torch.manual_seed(0)
    (y, u), (other, _) = (tree_leaves(m.simulate(x)) for _ in range(2))
    torch.manual_seed(0)
    assert torch.equal(tree_leaves(m.simulate(x))[0], y) and not torch.equal(y, other)
    found = torch.stack([y.mean(), y.std(), u.min(), u.max()])
    torch.testing.assert_close(found, torch.tensor([3.0, 2, -1, 5]), rtol=0, atol=0.05)
