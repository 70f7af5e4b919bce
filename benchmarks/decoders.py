"""Generation with every decoder of Transformers that can be made small, beside PyTorch's own.

    python -m benchmarks.decoders [FAMILY ...]

Each family runs in a process of its own, so that a crash or a conversion that never ends is counted.
"""

from __future__ import annotations

import argparse
import collections
import multiprocessing
import resource
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from converter import ConversionError, Generation
from converter.api.functions import to_trt
from tests.cases.libraries import Unsuited, decoder

#: CPU seconds, after which a family is given up.
_LIMIT = 90


def outcome(family: str, verify: bool) -> tuple[str, str]:
    try:
        model, ask, want = decoder(family)
        got = to_trt(model, Generation(2, 16), verify=verify).simulated().generate(**ask)
    except Unsuited:
        return "left out", ""
    except ConversionError as error:
        return "refused", " ".join(str(error).split())[:300]
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {str(error)[:300]}"
    logits, wanted = torch.stack(got.logits), torch.stack(want.logits)
    scale = float(wanted.nan_to_num(0, 0, 0).abs().max())
    right = got.sequences.equal(want.sequences) and torch.allclose(logits, wanted, 0, 1e-3 * scale)
    return "right" if right else "wrong", ""


def _in_child(family: str, verify: bool, answer: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (_LIMIT, _LIMIT))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    answer.send((*outcome(family, verify), time.process_time()))


def _apart(family: str, verify: bool) -> str:
    ours, theirs = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("forkserver").Process(target=_in_child, args=(family, verify, theirs))
    child.start()
    child.join()
    verdict, why, seconds = ours.recv() if ours.poll() else ("crashed", f"killed, or over {_LIMIT} s", _LIMIT)
    print(f"{family:28}{verdict:9}{seconds:4.0f} s  {why}", flush=True)
    return verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--no-verify", action="store_true", help="quicker; the results are compared anyway")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    loaded = ["__main__", "converter.api.generation", "transformers.models.llama.modeling_llama"]
    multiprocessing.set_forkserver_preload(loaded)
    with ThreadPoolExecutor(args.jobs) as threads:
        counts = collections.Counter(
            threads.map(lambda name: _apart(name, not args.no_verify), args.families)
        )
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))


if __name__ == "__main__":
    main()
