"""Wrote `tests/data/eab711a` with the release of that commit: `python -m tests.released.save_eab711a FOLDER`.

The pickles name the classes `Opaque` and `Coder`, so those stay in this module.
"""

import copy
import json
import lzma
import pickle
import sys
import types
from pathlib import Path

import torch
from torch import nn
from torch.utils import _pytree as pytree

import converter
from converter import Generation, Input
from converter.serving import export_triton

ROWS = Input(min=(1, 4), opt=(2, 4), max=(6, 4), axes={0: "batch"})
PROMPT = torch.tensor([[3, 5, 7, 2], [4, 4, 6, 1]])
NEW_TOKENS = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("average", torch.ones(4))

    def forward(self, x):
        self.average = 0.5 * self.average + self.layer(x).mean(0)
        return x + self.average


class Selecting(nn.Module):
    """Has outputs with one and with two lengths from data, and a check on values."""

    def forward(self, x):
        torch._check(x.max().item() < 50)
        rows, columns = x[:, 0] > 0, x[0] > 0
        return x[rows], x[rows][:, columns]


class Widening(nn.Module):
    def forward(self, x):
        return x.double() * 2


class Assigning(nn.Module):
    def forward(self, batch):
        batch["twice"] = batch["x"] * 2
        return batch["x"].sum(1)


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


class Coder(nn.Module):
    factor = 0.5

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)

    def decode(self, x):
        return self.layer(x) * self.factor


class Opaque(nn.Module):
    def forward(self, x):
        return torch.from_numpy(x.detach().numpy() * 3)


def language_models():
    import transformers

    ids = {"vocab_size": 16, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    gpt2 = transformers.GPT2Config(
        n_embd=8, n_layer=1, n_head=2, n_positions=16, initializer_range=1.0, **ids
    )
    t5 = transformers.T5Config(decoder_start_token_id=0, tie_word_embeddings=False, **sizes, **ids)
    return {
        "decoder": transformers.GPT2LMHeadModel(gpt2),
        "seq2seq": transformers.T5ForConditionalGeneration(t5),
    }


def record(function, *calls):
    """Calls in a row, as `tests.released.calls` gives them."""
    records = []
    for args in calls:
        after = copy.deepcopy(list(args))
        with torch.no_grad():
            result = function(*after)
        leaves = [leaf.clone() for leaf in pytree.tree_leaves(result)]
        records.append({"args": list(args), "type": type(result).__name__, "result": leaves, "after": after})
    return records


def write(folder):
    torch.manual_seed(0)
    (folder / "pickles").mkdir(parents=True)
    calls, reports, texts = {}, {}, {}

    def dump(name, thing):
        (folder / "pickles" / f"{name}.pkl").write_bytes(pickle.dumps(thing, protocol=4))

    def convert(name, model, shape, *examples, saves=True, **options):
        m = converter.to_trt(model, shape, backend="rtx", target="sm86", **options)
        if saves:
            m.save(folder / "saved" / name, simulation=True)
        dump(f"module_{name}", m)
        calls[name], reports[name] = record(copy.deepcopy(model), *examples), m.report.to_dict()
        return m

    rows = [[torch.randn(count, 4)] for count in (2, 6, 1)]
    layers = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)).eval()
    image = nn.Sequential(
        nn.Conv2d(1, 32, 3), nn.GroupNorm(2, 32), nn.Conv2d(32, 1, 1), nn.AvgPool2d(8)
    ).eval()
    picture = (torch.arange(400.0)[:, None] % 13 + torch.arange(400) % 7)[None, None]

    stateful = convert("state", Averaging().eval(), ROWS, *rows)
    stateful.simulate(*rows[0])
    dump("state_after_one_call", stateful)
    swappable = convert("swappable", layers, ROWS, *rows, swappable=["2"])
    swappable.load_weights({"2.bias": layers[2].bias + 1})
    swappable.save(folder / "saved" / "swapped", simulation=True)
    dump("module_swapped", swappable.configure(cuda_graphs=True, max_contexts=2))
    calls["swapped"], reports["swapped"] = record(lambda x: layers(x) + 1, *rows), reports["swappable"]
    convert(
        "profiles",
        layers,
        None,
        *rows,
        profiles=[Input(min=(1, 4), max=(2, 4)), Input(min=(3, 4), max=(6, 4))],
    )
    assert convert("host", image, picture, [picture], gpu_budget="12MiB").report.gpu.host
    convert("padded", Selecting().eval(), Input(min=(1, 4), max=(6, 4), example=rows[1][0]), *rows)
    convert("float64", Widening().eval(), ROWS, *rows)
    convert("assigning", Assigning().eval(), [{"x": (2, 4)}], [{"x": rows[0][0]}])
    convert("random", Noisy().eval(), (2, 4))
    convert("method", Coder().eval().decode, ROWS, *rows)
    around = nn.Sequential(nn.Linear(4, 4), Opaque(), nn.Linear(4, 2)).eval()
    convert("python", around, (2, 4), rows[0], fallback=["1"], saves=False)
    dump("simulated", converter.to_trt(layers, ROWS).simulated())
    for name, model in language_models().items():
        convert(name, model.eval(), Generation(2, 12))
        calls[name] = model.generate(PROMPT, **NEW_TOKENS)
    for name in ("state", "padded", "host", "swapped"):
        export_triton(folder / "saved" / name, folder / "triton")

    for name, model, shape in (("state", Averaging(), ROWS), ("assigning", Assigning(), [{"x": (2, 4)}])):
        dump(f"trace_{name}", converter.trace(model.eval(), shape))
        calls[f"trace_{name}"] = record(model, *(call["args"] for call in calls[name]))
    dump(
        "trace_padded", converter.trace(Selecting().eval(), Input(min=(1, 4), max=(6, 4), example=rows[1][0]))
    )
    try:
        converter.to_trt(image, (1, 1, 400, 400), memory_budget="1KiB")
    except converter.BudgetError as error:
        refusal = error
    results = {
        "generation": Generation(2, 12),
        "cache": converter.Cache("engines", 2**20),
        "images": converter.images("photos", mean=[0.5] * 3, std=[0.25] * 3),
        "verification": stateful.report.verification,
        "report_host": converter.load(folder / "saved" / "host").report,
        "check": converter.check(layers, ROWS),
        "comparison": converter.compare(layers, ROWS, precision="fp16"),
        "benchmark": converter.benchmark(layers, ROWS),
        "convolutions": converter.find_convs(image, (1, 1, 16, 16)),
        "exported": export_triton(folder / "saved" / "profiles", folder / "triton"),
        "budget_error": refusal,
    }
    for name, result in results.items():
        dump(name, result)
        texts[name] = str(result)
    dump("engines", converter.load(folder / "saved" / "host").engines)

    torch.save(calls, folder / "calls.pt")
    versions = {"torch": torch.__version__, "tensorrt-rtx": stateful.engines[0].version}
    expected = {"written_with": versions, "reports": reports, "texts": texts}
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    for path in [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size > 20_000]:
        path.with_name(f"{path.name}.xz").write_bytes(lzma.compress(path.read_bytes()))
        path.unlink()


if __name__ == "__main__":
    # Reports hold the models' file name, and pickles their module's. Give both as any checkout has them.
    module = sys.modules["tests.released.save_eab711a"] = types.ModuleType("tests.released.save_eab711a")
    exec(compile(Path(__file__).read_text(), "tests/released/save_eab711a.py", "exec"), vars(module))
    module.write(Path(sys.argv[1]))
