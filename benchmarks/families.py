"""Every architecture of a library that can be made small, converted and compared with PyTorch's own results.

    python -m benchmarks.families decoders|transformers|timm|diffusers [FAMILY ...]

A decoder generates. The others are converted for a range of sizes, and compared at one that was no example.
Each family runs in a process of its own, so that a crash or a conversion that never ends is counted.
"""

from __future__ import annotations

import argparse
import collections
import multiprocessing
import resource
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import timm
import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES

from converter import ConversionError, Generation, Input
from converter.api.functions import to_trt
from converter.verification.rounding import FORMATS, Rounding
from tests.cases import denoisers
from tests.cases.denoiser_settings import SQUARE
from tests.cases.libraries import Unsuited, backbone, decoder, image_model

#: CPU seconds, after which a family is given up.
_LIMIT = 120


def _agree(got: object, want: object) -> bool:
    ours, theirs = ([t for t in tree_leaves(each) if isinstance(t, torch.Tensor)] for each in (got, want))
    return len(ours) == len(theirs) and all(
        a.shape == b.shape
        and torch.allclose(a, b, 0, 1e-3 * float(b.float().nan_to_num(0, 0, 0).abs().max()), equal_nan=True)
        for a, b in zip(ours, theirs)
        if b.numel()
    )


def _generates(family: str, verify: bool) -> bool:
    model, ask, want = decoder(family)
    got = to_trt(model, Generation(2, 16), verify=verify).simulated().generate(**ask)
    return got.sequences.equal(want.sequences) and _agree(got.logits, want.logits)


def _matches(
    model: torch.nn.Module,
    arguments: Callable[..., dict],
    sizes: list[tuple],
    verify: bool,
    sides: str = "",
) -> bool:
    """`sizes` are the least, the example's, the one to compare at, and the greatest.

    `sides` is "free" or "equal" for a latent, each of whose sides is a multiple of half its least.
    """
    least, example, other, most = (arguments(*size) for size in sizes)
    try:
        with torch.no_grad():
            want = model(**other)
    except Exception as error:
        raise Unsuited(str(error)) from error
    with torch.no_grad(), Rounding(FORMATS["fp32"], seed=1):
        if not _agree(model(**other), want):
            raise Unsuited("it is random, or with these weights the last bits of fp32 decide its result")

    batches = sizes[0][0], sizes[-1][0]

    def declared(x: object, low: object, high: object) -> object:
        if not torch.is_tensor(x):
            holds_tensors = any(map(torch.is_tensor, tree_leaves(x)))
            return list(map(declared, x, low, high)) if holds_tensors else Input(value=x)
        steps = {axis: n // 2 for axis, n in enumerate(low.shape) if axis and n != high.shape[axis]}
        axes = dict.fromkeys(steps if sides == "equal" else (), "side")
        latent = {
            "multiple_of": steps,
            "axes": axes | ({0: "batch"} if (len(low), len(high)) == batches else {}),
        }
        return Input(min=low.shape, max=high.shape, example=x, **latent if sides else {})

    shapes = {name: declared(x, least[name], most[name]) for name, x in example.items()}
    return _agree(to_trt(model, shapes, verify=verify).simulate(**other), want)


def _transformer(family: str, verify: bool) -> bool:
    return _matches(*backbone(family), [(1, 4), (2, 9), (3, 13), (4, 24)], verify)


def _image_model(family: str, verify: bool) -> bool:
    model, shape = image_model(family)
    return _matches(model, lambda batch: {"x": torch.randn(batch, *shape)}, [(1,), (2,), (1,), (4,)], verify)


def _denoiser(family: str, verify: bool) -> bool:
    sides = "equal" if family in SQUARE else "free"
    return _matches(*denoisers.denoiser(family), [(1, 16), (2, 16), (3, 32), (4, 48)], verify, sides)


#: For each sweep, its families and how one is tried.
_SWEEPS = {
    "decoders": (lambda: sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), _generates),
    "transformers": (lambda: sorted(MODEL_MAPPING_NAMES), _transformer),
    "timm": (timm.list_modules, _image_model),
    "diffusers": (denoisers.families, _denoiser),
}


def outcome(sweep: str, family: str, verify: bool) -> tuple[str, str]:
    try:
        return "right" if _SWEEPS[sweep][1](family, verify) else "wrong", ""
    except Unsuited as error:
        return "left out", " ".join(str(error).split())[:100]
    except ConversionError as error:
        return "refused", " ".join(str(error).split())[:400]
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _in_child(sweep: str, family: str, verify: bool, answer: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (_LIMIT, _LIMIT))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    answer.send((*outcome(sweep, family, verify), time.process_time()))


def _apart(sweep: str, family: str, verify: bool) -> str:
    ours, theirs = multiprocessing.Pipe(duplex=False)
    context = multiprocessing.get_context("forkserver")
    child = context.Process(target=_in_child, args=(sweep, family, verify, theirs))
    child.start()
    child.join()
    verdict, why, seconds = ours.recv() if ours.poll() else ("crashed", f"killed, or over {_LIMIT} s", _LIMIT)
    print(f"{family:35} {verdict:9}{seconds:4.0f} s  {why}", flush=True)
    return verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", choices=_SWEEPS)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--no-verify", action="store_true", help="quicker; the results are compared anyway")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    loaded = ["benchmarks.families", "converter.api.generation", "transformers.models.llama.modeling_llama"]
    multiprocessing.set_forkserver_preload(loaded)
    families = args.families or _SWEEPS[args.sweep][0]()
    with ThreadPoolExecutor(args.jobs) as threads:
        verdicts = threads.map(lambda name: _apart(args.sweep, name, not args.no_verify), families)
        counts = collections.Counter(verdicts)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))


if __name__ == "__main__":
    main()
