"""Calibrate the simulator on ONNX's node tests, as NVIDIA's parser turns them into networks.

    python -m benchmarks.onnx_nodes [--only REGEX] [--no-build]

Neither the networks nor the expected outputs come from this project, so a misreading of TensorRT
that the simulator shared with the lowering would show here. Exits with 1 on an unexplained mismatch.
"""

from __future__ import annotations

import argparse
import re
import sys
import warnings
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper

from converter import simulator
from converter.core import _trt
from converter.core.errors import SimulationError
from converter.simulator import dtypes

#: Why a case cannot match, by a pattern for its name without `test_`.
EXPLAINED = {
    # The parser's network is not the ONNX model.
    r"(gru|lstm|simple_rnn)_batchwise": "parser: ignores `layout`",
    r"averagepool_2d_ceil_last_window_starts_on_pad|maxpool_2d_ceil_output_size_reduce_by_one": (
        "parser: keeps a last window that starts in the padding"
    ),
    r"triu(_neg|_one_row|_out_neg_out|_out_pos|_pos|_square|_square_neg)?": "parser: `upper` defaults to 0",
    r"attention_4d_(gqa_)?causal_nonpad_(?!.*expanded).*": "parser: ignores `nonpad_kv_seqlen`",
    r"attention_(bidirectional|local)_window": "parser: ignores the window sizes",
    r"cast(like)?_no_saturate_FLOAT(16)?_to_FLOAT8E4M3FN(_expanded)?": "parser: ignores `saturate`",
    r"globallppool_(1d_p3|3d)": "parser: takes no absolute value",
    r"hammingwindow(_alpha_beta|_symmetric)?": "parser: fixes the coefficients at 25/46 and 21/46",
    r"mvn_epsilon": "parser: ignores `epsilon`",
    r"negative_pad_wrap": "parser: wraps before it crops",
    r"spacetodepth_crd_mode_example": "parser: ignores `mode`",
    # The network is right, but its types cannot reach the case's tolerance.
    r"logsoftmax_small_log_probability_.*": "rounding: the logarithm of a sum that rounds to 1, with atol=0",
    r"logsoftmax_(large_finite_gap|tied_maxima)": "rounding: softmax underflows before the logarithm",
    r"reduce_log_sum_exp_float16_large_sum": "rounding: the sum, 65536, overflows float16",
    r"geglu(_approximate_none|_float16)?_expanded": "rounding: 1 + erf(x) cancels in float32",
    r"stft(_with_window)?": "rounding: a float32 sum where the exact result is 0",
    r"attention_4d_causal_fp16_expanded": "rounding: two float16 steps, where the tolerance is less",
    # ONNX and TensorRT promise different things.
    r"bernoulli_(double|seed)_expanded": "random",
    r"attention_23_boolmask_fullymasked_row_nan_robustness": "unspecified: a row with every key masked",
    r"cast(like)?_FLOAT(16)?_to_INT4(_expanded)?": "unspecified: a cast of values outside int4's range",
    r"nonmaxsuppression_two_classes": "TensorRT sorts boxes by score, ONNX by class",
    r"quantizelinear_blocked_asymmetric": "TensorRT has no zero points",
}


@dataclass
class Outcome:
    """What became of a case that the parser accepted. `problem` is empty if it matched."""

    built: bool
    problem: str
    kinds: set[str]


def explanation(name: str) -> str | None:
    return next(
        (why for pattern, why in EXPLAINED.items() if re.fullmatch(f"test_(?:{pattern})", name)), None
    )


def collect() -> list[Any]:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The cases divide by zero and overflow on purpose.
        return sorted(collect_testcases(None), key=lambda case: case.name)


def _array(value: Any) -> np.ndarray | None:
    """None for the sequences and absent optionals that TensorRT has no tensor for."""
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, (np.ndarray, np.generic)) else None


def _tensor(array: np.ndarray, dtype: str) -> torch.Tensor:
    exact = np.int64 if array.dtype.kind in "iub" else np.float64
    return torch.from_numpy(array.astype(exact)).to(dtypes.public(dtype))


def _freeze(model: onnx.ModelProto, feeds: dict[str, np.ndarray], everything: bool) -> bytes:
    """The model with its shape-like inputs, or all but its first, turned into initializers."""
    frozen = onnx.ModelProto()
    frozen.CopyFrom(model)
    for index, entry in reversed(list(enumerate(model.graph.input))):
        array = feeds[entry.name]
        shape_like = array.ndim <= 1 and array.size <= 16 and (array.dtype == np.int64 or index > 0)
        if shape_like or (everything and index > 0):
            frozen.graph.initializer.append(numpy_helper.from_array(array, entry.name))
            del frozen.graph.input[index]
    return frozen.SerializeToString()


def _difference(actual: torch.Tensor, expected: np.ndarray, case: Any) -> str:
    if tuple(actual.shape) != expected.shape:
        return f"shape {tuple(actual.shape)}, expected {expected.shape}"
    if not actual.is_floating_point():
        wrong = actual.long().numpy() != expected.astype(np.int64)
    else:
        # ONNX's own runner allows bfloat16 two units in the last place.
        rtol = max(case.rtol, 2**-6) if actual.dtype == torch.bfloat16 else case.rtol
        wrong = ~np.isclose(actual.double().numpy(), expected.astype(np.float64), rtol, case.atol, True)
    if not wrong.any():
        return ""
    got, wanted = actual.double().numpy()[wrong], expected.astype(np.float64)[wrong]
    worst = np.abs(got - wanted).argmax()
    return f"{wrong.sum()} of {wrong.size} values differ, at worst {got[worst]:.7g} for {wanted[worst]:.7g}"


class Calibration:
    """Runs cases. Building is the slow part, and only tells whether TensorRT takes the network."""

    def __init__(self, build: bool) -> None:
        self.trt = trt = _trt.backend("rtx").trt
        self.logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
        self.builder = trt.Builder(self.logger)
        self.build = build

    def check(self, case: Any) -> Outcome | None:
        """None if the parser refuses the case."""
        given, expected = ([_array(value) for value in group] for group in case.data_sets[0])
        if any(array is None or array.dtype == object for array in (*given, *expected)):
            return None
        feeds = {entry.name: array for entry, array in zip(case.model.graph.input, given)}
        for everything in (False, True):  # The parser wants some weights to be initializers.
            definition = self.builder.create_network(0)
            parser = self.trt.OnnxParser(definition, self.logger)
            if parser.parse(_freeze(case.model, feeds, everything)):
                break
        else:
            return None
        # Through the file format, so that every layer type is shown to survive it.
        network = simulator.loads(simulator.dumps(simulator.read(definition, self.trt)))
        try:
            inputs = {wire.name: _tensor(feeds[wire.name], wire.dtype) for wire in network.inputs}
            pairs = zip(simulator.run(network, inputs).values(), expected, strict=True)
            problem = "; ".join(filter(None, (_difference(*pair, case) for pair in pairs)))
        except SimulationError as error:
            problem = str(error)
        config = self.builder.create_builder_config()
        built = self.build and self.builder.build_serialized_network(definition, config) is not None
        return Outcome(built, problem, {layer.kind for layer in network.layers})

    def sweep(self, cases: list[Any]) -> dict[str, Outcome]:
        return {case.name: outcome for case in cases if (outcome := self.check(case))}


def _tally(label: str, outcomes: list[Outcome]) -> str:
    matched = sum(not outcome.problem for outcome in outcomes)
    return f"{len(outcomes)} {label}, of which {matched} matched ({matched / max(len(outcomes), 1):.1%})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", metavar="REGEX", help="run the cases whose name has this")
    parser.add_argument("--no-build", action="store_true", help="parse and simulate only, which is quick")
    args = parser.parse_args()
    calibration = Calibration(build=not args.no_build)
    cases = [case for case in collect() if re.search(args.only, case.name)]
    outcomes = calibration.sweep(cases)

    mismatches = defaultdict(list)
    for name, outcome in outcomes.items():
        if outcome.problem:
            mismatches[explanation(name) or "UNEXPLAINED"].append(name)
    for why, names in sorted(mismatches.items()):
        print(f"{why} ({len(names)}, {sum(outcomes[name].built for name in names)} built)")
        for name in names:
            print(f"    {name}: {outcomes[name].problem}")
    kinds = sorted({kind for outcome in outcomes.values() if not outcome.problem for kind in outcome.kinds})
    print(f"\n{len(kinds)} layer types in matched cases: {' '.join(kinds)}")
    print(f"{len(cases)} cases (onnx {onnx.__version__}, tensorrt-rtx {calibration.trt.__version__})")
    print(_tally("parsed", list(outcomes.values())))
    if calibration.build:
        print(_tally("built", [outcome for outcome in outcomes.values() if outcome.built]))
    return int("UNEXPLAINED" in mismatches)


if __name__ == "__main__":
    sys.exit(main())
