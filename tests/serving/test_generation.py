"""A model for generation in the real Triton server. Only the GPU is fake."""

import contextlib
import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from converter import Generation, InputError, to_trt
from converter.serving import export_triton
from tests.api.test_generation import tiny

from .server import HOST, fake_the_gpu, needs_triton, serving

pytestmark = needs_triton
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{i}" for i in range(43))]
#: Notes each run of the engine, as a line with its batch size.
COUNTING = """
from converter.runtime.torch.loaded_program import LoadedProgram as _L
def _run(self, tensors, *rest, run=_L.run):
    with open({path!r}, "a") as file:
        print(len(tensors["input_ids"]), file=file)
    return run(self, tensors, *rest)
_L.run = _run
"""


@pytest.fixture(scope="module")
def model():
    made = tiny("Mistral")
    made.generation_config.eos_token_id = None
    return made


@pytest.fixture(scope="module")
def tokenizer():
    made = transformers.BertTokenizer({word: i for i, word in enumerate(WORDS)})
    made.chat_template = "{% for m in messages %}w1 {{ m.content }} {% endfor %}w2"
    return made


@pytest.fixture(scope="module")
def server(model, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("generation")
    to_trt(model, Generation(8, 200), verify=False, backend="rtx", target="sm86").save(
        folder / "lm", simulation=True
    )
    with pytest.raises(InputError, match="needs its tokenizer"):
        export_triton(folder / "lm", folder / "repository")
    path = export_triton(folder / "lm", folder / "repository", tokenizer=tokenizer).path
    fake_the_gpu(path, folder / "lm")
    with open(path / "1" / "model.py", "a") as script:
        script.write(COUNTING.format(path=str(folder / "runs")))
    with serving(folder / "repository") as running:
        running.runs = lambda: list(map(int, (folder / "runs").read_text().split()))
        yield running


def events(server, endpoint="generate_stream", **body):
    with contextlib.closing(
        http.client.HTTPConnection(HOST, server.ports["http"], timeout=120)
    ) as connection:
        connection.request("POST", f"/v2/models/lm/{endpoint}", json.dumps(body))
        with connection.getresponse() as response:
            yield from (json.loads(line.removeprefix(b"data: ")) for line in response if line.strip())


def alone(model, tokenizer, ids, count):
    import torch

    tokens = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :]
    return tokenizer.decode(tokens, skip_special_tokens=True)


def test_eight_clients_who_arrive_apart_get_their_own_tokens_in_a_third_of_the_runs(server, model, tokenizer):
    prompts = [" ".join(WORDS[5 + (7 * n + 3 * i) % 43] for i in range(1 + 5 * n % 13)) for n in range(8)]
    before = len(server.runs())

    def client(n):
        while len(server.runs()) < before + 3 * n:  # until the others are under way
            time.sleep(0.005)
        return list(events(server, text_input=prompts[n], max_tokens=40 + n, stream=True))

    with ThreadPoolExecutor(8) as threads:
        streams = list(threads.map(client, range(8)))
    for n, stream in enumerate(streams):
        want = alone(model, tokenizer, tokenizer(prompts[n])["input_ids"], 40 + n)
        assert "".join(each["text_output"] for each in stream) == want
        assert len(stream) > 5 and stream[-1]["finish_reason"] == "length"
    assert len(server.runs()) - before <= sum(range(40, 48)) / 3


def test_a_chat_sampling_and_bad_requests(server, model, tokenizer):
    def ask(**body):
        (answer,) = events(server, "generate", **body)
        return answer.get("text_output") or answer["error"]

    messages = [{"role": "user", "content": "w7 w8"}]
    ids = tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
    with ThreadPoolExecutor(1) as beside:
        answer = beside.submit(ask, messages=json.dumps(messages), max_tokens=30)
        assert "no more than 200 together" in ask(text_input="w1", max_tokens=500)
        assert "cannot be read" in ask(messages="[")
        assert "temperature" in ask(text_input="w1", temperature=-1.0)
        drawn = [ask(text_input="w1", max_tokens=9, temperature=2.0, seed=seed) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    assert answer.result() == alone(model, tokenizer, ids, 30)


def test_a_client_that_leaves_frees_its_row(server):
    before, stream = len(server.runs()), events(server, text_input="w3", max_tokens=190, stream=True)
    next(stream)
    stream.close()
    list(events(server, "generate", text_input="w4", max_tokens=40))
    assert server.runs()[-1] == 1 and len(server.runs()) - before < 120
