"""The folders, Triton repositories and pickles of the second release open, and give their numbers."""

import copy
import io
import pickle

import pytest
import torch

import converter
from converter.runtime import load as load_without_torch
from converter.serving import export_triton
from tests.released import SECOND, assert_answers, assert_close, assert_holds, calls, expected, unpack
from tests.released.save_eab711a import NEW_TOKENS, PROMPT, ROWS, Coder
from tests.serving.in_process import serve

MODELS = ("state", "swappable", "swapped", "profiles", "host", "padded", "float64", "assigning", "method")
WAYS = ("folder", "pickle", "folder, saved again", "pickle, pickled again")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("released"), SECOND)


@pytest.fixture
def unpickled(data):
    return lambda name: pickle.loads((data / "pickles" / f"{name}.pkl").read_bytes())


@pytest.fixture(params=WAYS)
def opened(request, data, unpickled, tmp_path):
    def open_model(name):
        m = (
            converter.load(data / "saved" / name)
            if "folder" in request.param
            else unpickled(f"module_{name}")
        )
        if "saved again" in request.param:
            m.save(tmp_path, simulation=True)
            return converter.load(tmp_path)
        return pickle.loads(pickle.dumps(m)) if "pickled again" in request.param else m

    return open_model


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_its_numbers(opened, name, fake_gpu):
    m = opened(name)
    assert_holds(m.report.to_dict(), expected("reports", SECOND)[name])
    assert_answers(m.simulate, name, SECOND)
    m.reset()
    assert_answers(m, name, SECOND)
    m.close()


@pytest.mark.parametrize("name", ["decoder", "seq2seq"])
def test_a_language_model_generates_its_tokens(opened, name, fake_gpu):
    m = opened(name)
    for each in m.simulated(), m:
        assert torch.equal(each.generate(PROMPT, **NEW_TOKENS), calls(name, SECOND))
    m.close()


def test_weights_can_still_be_swapped(opened):
    m = opened("swapped")
    before = m.simulate(x := torch.zeros(1, 4))
    m.load_weights({"2.weight": torch.zeros(2, 8), "2.bias": torch.tensor([1.0, 2.0])})
    assert m.simulate(x).tolist() == [[1, 2]] != before.tolist()
    with pytest.raises(converter.InputError, match="built into the engine"):
        m.load_weights({"0.bias": torch.zeros(8)})


def test_values_are_still_checked(opened):
    with pytest.raises(converter.InputError, match="< 50"):
        opened("padded").simulate(torch.full((2, 4), 60.0))


def test_a_method_is_still_no_module(opened):
    m = opened("method")
    assert not isinstance(m, torch.nn.Module) and m.factor == Coder.factor


def test_a_random_model_draws(opened):
    assert 0.1 < opened("random").simulate(torch.zeros(2, 4)).std() < 3


def test_a_pickle_keeps_its_state_its_mode_and_its_python(unpickled):
    call = calls("state", SECOND)[1]
    for m in unpickled("state_after_one_call"), pickle.loads(pickle.dumps(unpickled("state_after_one_call"))):
        assert_close(m.simulate(*call["args"]), call["result"][0])
    assert_answers(unpickled("simulated"), "swappable", SECOND)
    assert_answers(pickle.loads(pickle.dumps(unpickled("module_python"))).simulate, "python", SECOND)


@pytest.mark.parametrize("name", ["state", "swapped", "profiles", "host", "padded"])
def test_a_repository_serves_and_a_folder_runs_without_torch(data, name, fake_gpu, tmp_path):
    fake_gpu.learn(data / "saved" / name)
    given = calls(name, SECOND)
    with load_without_torch(data / "saved" / name) as model:
        (argument,) = model.inputs
        direct = [model.run({argument.name: call["args"][0].numpy()}) for call in given]
    assert_close(
        [list(map(torch.from_numpy, each.values())) for each in direct], [c["result"] for c in given]
    )
    for call, response in zip(
        given, serve(data / "triton" / name, [{argument.name: c["args"][0]} for c in given])
    ):
        assert_close(list(response.values()), call["result"])
    again = export_triton(data / "saved" / name, tmp_path).path
    assert (again / "config.pbtxt").read_text() == (data / "triton" / name / "config.pbtxt").read_text()


@pytest.mark.parametrize("name", ["trace_state", "trace_assigning"])
def test_a_graph_runs(unpickled, name):
    assert_answers(unpickled(name), name, SECOND)
    assert_answers(pickle.loads(pickle.dumps(unpickled(name))), name, SECOND)


def test_a_graph_with_lengths_from_data_runs(unpickled):
    assert_answers(unpickled("trace_padded"), "padded", SECOND)


@pytest.mark.parametrize(
    "name", ["verification", "check", "comparison", "convolutions", "exported", "budget_error"]
)
def test_a_result_prints_as_it_did(unpickled, name):
    assert str(unpickled(name)) == expected("texts", SECOND)[name]


def test_the_other_results_keep_their_fields(unpickled, data):
    assert unpickled("generation") == converter.Generation(2, 12)
    assert unpickled("cache").max_bytes == 2**20
    assert unpickled("report_host") == converter.load(data / "saved" / "host").report
    assert unpickled("engines") == converter.load(data / "saved" / "host").engines
    assert type(unpickled("images")).__name__ == "Images"
    assert str(unpickled("benchmark"))


def test_a_new_pickle_names_one_function_of_ours():
    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    named, m = set(), converter.to_trt(Coder().eval().decode, ROWS)
    again = Noting(io.BytesIO(pickle.dumps(m))).load()
    assert [name for name in named if name.startswith("converter")] == ["converter.core.pickles.restore"]
    assert_close(again.simulate(x := torch.randn(2, 4)), m.simulate(x))


def test_forks_that_are_pickled_together_still_share_their_weights(unpickled):
    m = unpickled("module_swappable")
    first, second = pickle.loads(pickle.dumps([m, m.fork()]))
    first.load_weights({"2.weight": torch.zeros(2, 8), "2.bias": torch.ones(2)})
    assert second.simulate(torch.zeros(1, 4)).tolist() == [[1, 1]]


def test_the_engines_of_an_encoder_still_come_first(opened):
    assert [engine.outputs[0].name for engine in opened("seq2seq").engines] == [
        "hidden",
        "source_keys_0",
        "logits",
    ]


@pytest.mark.parametrize("again", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
def test_a_forward_that_is_kept_elsewhere_goes_on_sharing_the_state(unpickled, again):
    m = unpickled("module_state").simulated()
    m.report = "replaced"
    m, forward = again([m, m.forward])
    first, second, _ = calls("state", SECOND)
    assert_close([m(*first["args"]), forward(*second["args"])], first["result"] + second["result"])
    assert m.report == "replaced"
