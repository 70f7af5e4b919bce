"""`generate` on converted models gives what it gives on Transformers' own."""

import copy
import functools
import pickle
import sys

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import converter
from converter import ConversionError, Generation, InputError, runtime, to_trt
from converter.api.generation import probing
from converter.cli import main
from converter.core import _trt
from converter.runtime.torch.loaded_program import LoadedProgram
from tests.cases import libraries

SMALL = {"vocab_size": 48, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = SMALL | {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8}
DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.4}
CONFIGS = {
    "Llama": DECODER,
    "Mistral": DECODER | {"sliding_window": 4},
    "Gemma3Text": DECODER | {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
    "Mixtral": DECODER | {"num_local_experts": 4},
    "GPT2": SMALL | {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16, "initializer_range": 0.4},
    "T5": SMALL
    | {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
}
IDS = torch.tensor([[5, 9, 11, 7, 30], [0, 0, 21, 4, 8]])
PROMPTS = {"input_ids": IDS, "attention_mask": (IDS != 0).long()}
SCORED = {"return_dict_in_generate": True, "output_logits": True, "min_new_tokens": 6, "max_new_tokens": 6}


def tiny(kind, **changes):
    torch.manual_seed(0)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "T5" else transformers.AutoModelForCausalLM
    return auto.from_config(getattr(transformers, f"{kind}Config")(**CONFIGS[kind] | changes)).eval()


@functools.cache
def converted(kind):
    return (model := tiny(kind)), to_trt(model, Generation(max_batch=4, max_tokens=16))


def same(m, model, prompts=PROMPTS, tolerance=1e-4, **options):
    results = []
    for each in (m, model):
        torch.manual_seed(1)
        results.append(
            each.generate(**{k: v.to(each.device) for k, v in prompts.items()}, **SCORED | options)
        )
    assert results[0].sequences.tolist() == results[1].sequences.tolist()
    got, want = (torch.stack(result.logits).cpu() for result in results)
    torch.testing.assert_close(got, want, rtol=0, atol=tolerance * want.abs().max().item())


@pytest.mark.parametrize("kind", CONFIGS)
def test_greedy_tokens_with_a_padded_batch(kind):
    model, m = converted(kind)
    same(m.simulated(), model)
    assert m.report.verification.shapes > 1 and len(str(m.report).splitlines()) < 25


@pytest.mark.parametrize("kind", ["Mistral", "T5"])
def test_beam_search_on_a_device(kind, device):
    model, m = converted(kind)
    if device.type == "cpu":  # the fake knows only the plans that were built while it was there
        m = to_trt(model, Generation(4, 16), verify=False)
    for graphs in (False, True):
        same(m.configure(cuda_graphs=graphs), model, num_beams=2, max_new_tokens=4, min_new_tokens=4)
    m.close()


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 8, "repetition_penalty": 1.3, "num_return_sequences": 2},
        {"use_cache": False},
        {"prefill_chunk_size": 2},
        {"prompt_lookup_num_tokens": 2},
    ],
    ids=["sampling", "no cache", "chunks", "lookup"],
)
def test_transformers_own_arguments(options):
    model, m = converted("Llama")
    same(m.simulated(), model, {"input_ids": torch.tensor([[5, 9, 5, 9, 5]])}, **options)


def test_streamers_stopping_criteria_and_going_on_from_a_cache():
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(None)

    model, m = converted("Llama")
    simulated, stop = m.simulated(), transformers.MaxLengthCriteria(8)
    options = {"stopping_criteria": [stop], "return_dict_in_generate": True, "eos_token_id": None}
    first = simulated.generate(IDS[:1], streamer=(seen := Streamer()), max_new_tokens=9, **options)
    assert [t.item() for t in seen[1:-1]] == first.sequences[0, 5:].tolist() and len(seen) == 5
    name, cache = list(first.items())[-1]
    options = {"max_new_tokens": 3, "attention_mask": torch.ones(1, 8), "eos_token_id": None}
    longer = simulated.generate(first.sequences, **{name: cache}, **options)
    assert longer.tolist() == model.generate(first.sequences, **options).tolist()
    with torch.no_grad():
        torch.testing.assert_close(m.simulate(IDS[:1]).logits, model(IDS[:1]).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["Llama", "T5"])
def test_more_beams_than_max_batch_take_several_runs(kind):
    model, m = converted(kind)
    same(m.simulated(), model, num_beams=5)


def test_limits_are_clear_errors():
    m = converted("Llama")[1].simulated()
    assert m.generate(IDS[:1], min_new_tokens=11, max_new_tokens=11).shape == (1, 16)
    assert m.generate(IDS[:1], min_new_tokens=12, max_new_tokens=12).shape == (1, 16)
    with pytest.raises(InputError, match="past max_tokens=16"):
        m.generate(torch.ones(1, 16).long(), max_new_tokens=1)
    for options, message in [
        ({"output_attentions": True, "max_new_tokens": 2}, "takes no output_attentions"),
    ]:
        with pytest.raises(InputError, match=message):
            m.generate(IDS[:1], **options)
    with pytest.raises(ConversionError, match="fails in PyTorch itself"):
        to_trt(tiny("GPT2"), Generation(max_tokens=17))
    with pytest.raises(InputError, match="has generate"):
        to_trt(torch.nn.Linear(2, 2).eval(), Generation())
    with pytest.raises(InputError, match="max_tokens must be"):
        Generation(max_tokens=1.5)


@pytest.mark.parametrize("kind", ["Llama", "T5"])
def test_it_saves_and_loads(kind, tmp_path):
    model, m = converted(kind)
    m.save(tmp_path, simulation=True)
    same(converter.load(tmp_path).simulated(), model)
    same(pickle.loads(pickle.dumps(m)).simulated(), model)
    with pytest.raises(InputError, match=r"converter\.load"):
        runtime.load(tmp_path)


def test_weights_are_stored_once_and_only_the_last_logits_are_computed():
    model = tiny("Llama", vocab_size=65536, num_hidden_layers=1)
    m = to_trt(model, Generation(max_tokens=512), precision="fp16", verify=False)
    assert m.report.weight_bytes < 1.2 * 2 * sum(p.numel() for p in model.parameters())
    assert m.report.activation_bytes < 512 * 65536 * 2 / 2
    assert len(m.engines[0].in_place) == 2
    same(m.simulated(), model, {"input_ids": IDS[:1]}, 2e-2, max_new_tokens=2, min_new_tokens=2)


class Written(TorchDispatchMode):
    """Counts the bytes that operators make or write, except within the fake device."""

    def __init__(self):
        super().__init__()
        self.bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, frame = op(*args, **kwargs or {}), sys._getframe()
        while frame and "fake_device" not in frame.f_code.co_filename:
            frame = frame.f_back
        if frame is None and not op.is_view and "empty" not in str(op):
            self.bytes += sum(t.nbytes for t in tree_leaves(result) if isinstance(t, torch.Tensor))
        return result


@pytest.mark.parametrize("how", ["in place", "without the layer"])
@pytest.mark.slow
def test_the_bytes_copied_for_a_token_do_not_grow_with_max_tokens(fake_gpu, how, monkeypatch):
    if how == "without the layer":
        has = _trt.Backend.has_layer
        monkeypatch.setattr(_trt.Backend, "has_layer", lambda b, n: n != "kv_cache_update" and has(b, n))
    model, found = tiny("Llama", num_hidden_layers=1), []
    for length in (16, 128):
        m = to_trt(model, Generation(2, length), verify=False).configure(cuda_graphs=how == "in place")
        assert bool(m.engines[0].in_place) == (how != "without the layer")
        counts = []
        for tokens in (2, 2, 5):
            with Written() as written:
                m.generate(IDS[:1], num_beams=2, min_new_tokens=tokens, max_new_tokens=tokens)
            counts.append(written.bytes)
        found.append(counts[2] - counts[1])
        same(m, model)
        m.close()
    assert found[0] == found[1] > 0


def test_a_model_with_another_kind_of_memory_is_refused():
    config = transformers.RwkvConfig(vocab_size=16, hidden_size=8, num_hidden_layers=2)
    with pytest.raises(ConversionError, match="needs a cache of keys, values and recurrent states"):
        to_trt(transformers.RwkvForCausalLM(config).eval(), Generation(max_tokens=8))


def test_a_model_that_uses_its_cache_otherwise_is_caught():
    model = tiny("GPT2")
    model.transformer.h[0].register_forward_hook(lambda _, args, y: y + y.mean(1, keepdim=True))
    with pytest.raises(ConversionError, match="other logits"):
        to_trt(model, Generation(max_tokens=8))


def test_the_command_line(tmp_path):
    model = tiny("GPT2")
    model.save_pretrained(tmp_path / "hub")
    flags = ["--max-tokens", "12", "--max-batch", "2", "--simulation", "-o", str(tmp_path / "saved")]
    assert main(["convert", f"hf:{tmp_path / 'hub'}", *flags]) == 0
    same(converter.load(tmp_path / "saved").simulated(), model)
    assert str(tmp_path) not in (tmp_path / "saved" / "model.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "google-t5/t5-small",
        "openai/whisper-tiny",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_pretrained_models_give_pytorchs_greedy_tokens(name, fake_gpu):
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    if "whisper" in name:
        tone = torch.sin(torch.arange(32000) ** 1.2 / 40).numpy()
        prompts = transformers.AutoFeatureExtractor.from_pretrained(name)(
            tone, sampling_rate=16000, return_tensors="pt"
        )
    else:
        side = "right" if model.config.is_encoder_decoder else "left"
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        texts = ["translate English to German: The house is small.", "The capital of France is"]
        prompts = tokenizer(texts, return_tensors="pt", padding=True)
    m = to_trt(model, Generation(max_batch=len(prompts[model.main_input_name]), max_tokens=32))
    want = model.generate(**copy.copy(prompts), max_new_tokens=10).tolist()
    assert m.simulated().generate(**prompts, max_new_tokens=10).tolist() == want
    assert m.generate(**prompts, max_new_tokens=10).tolist() == want
    m.close()


def test_the_callers_own_cache_is_filled():
    model, m = converted("Llama")
    logits = []
    for each in m.simulated(), model:
        cache = transformers.DynamicCache()
        each(IDS[:1, :3], past_key_values=cache)
        logits.append(each(IDS[:1, 3:], past_key_values=cache).logits)
        assert cache.get_seq_length() == 5
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


def test_weights_are_swapped_in_the_encoder_and_the_decoder_alike(tmp_path):
    model = tiny("T5")
    with pytest.warns(converter.ConversionWarning, match="does not read"):
        to_trt(model, Generation(2, 16), swappable=["*.k"]).save(tmp_path, simulation=True)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.mul_(-2 if name.endswith(".k.weight") else 1)
    m = converter.load(tmp_path)
    m.load_weights(model.state_dict())
    same(m.simulated(), model)


@pytest.mark.parametrize("kind", ["Llama", "GPT2"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_positions_that_start_again(kind, use_cache):
    model, m = converted(kind)
    given = {"position_ids": torch.tensor([[0, 1, 2, 0, 1], [0, 0, 1, 2, 3]]), "use_cache": use_cache}
    torch.testing.assert_close(m.simulate(IDS, **given).logits, model(IDS, **given).logits, atol=1e-3, rtol=0)


def test_it_is_checked_on_what_the_model_generates_from_the_examples(monkeypatch):
    seen, compute = [], LoadedProgram.compute
    monkeypatch.setattr(LoadedProgram, "compute", lambda m, given: seen.append(given) or compute(m, given))
    to_trt(tiny("Llama"), Generation(2, 16, examples=[{"input_ids": [0, 5, 9], "attention_mask": [0, 1, 1]}]))
    assert any(call["input_ids"].tolist() == [[5, 9]] and not call["keys_0"].any() for call in seen)
    with pytest.raises(InputError, match="needs input_ids"):
        to_trt(tiny("Llama"), Generation(2, 16, examples=[{"tokens": [1]}]))


def test_attention_reads_only_the_live_part_of_the_cache(monkeypatch):
    monkeypatch.setattr(probing, "GROWTH", 4)
    model, slots, simulate = tiny("Mistral"), [], LoadedProgram.simulate
    m = to_trt(model, Generation(2, 14)).simulated()
    monkeypatch.setattr(
        LoadedProgram, "simulate", lambda *a: slots.append(a[1]["mask"].shape[1]) or simulate(*a)
    )
    same(m, model, max_new_tokens=9, min_new_tokens=9)
    assert slots == [8] * 4 + [12] * 4 + [14]


@pytest.mark.parametrize("kind", ["Llama", "T5"])
def test_a_text_is_scored_in_one_run(kind, monkeypatch):
    (model, m), runs, simulate = converted(kind), [], LoadedProgram.simulate
    monkeypatch.setattr(LoadedProgram, "simulate", lambda *a: runs.append(a[2]) or simulate(*a))
    labels = IDS.masked_fill(IDS == 0, -100)
    got, want = m.simulate(**PROMPTS, labels=labels), model(**PROMPTS, labels=labels)
    torch.testing.assert_close((got.loss, got.logits[0]), (want.loss, want.logits[0]), atol=1e-3, rtol=0)
    assert runs.count("decoder") == 1


def test_rows_of_the_cache_are_selected_and_repeated():
    (model, m), logits = converted("Llama"), []
    for each in m.simulated(), model:
        each(IDS[:, 2:], past_key_values=(cache := transformers.DynamicCache()))
        cache.batch_select_indices(torch.tensor([1]))
        cache.batch_repeat_interleave(3)
        logits.append(each(torch.tensor([[3], [4], [5]]), past_key_values=cache).logits)
    torch.testing.assert_close(*logits, atol=1e-3, rtol=0)


def test_it_drafts_for_another_model():
    target, draft = tiny("Llama", num_hidden_layers=3), converted("Llama")[1].simulated()
    options = {"max_new_tokens": 6, "eos_token_id": None}
    assert target.generate(IDS[:1], assistant_model=draft, **options).equal(
        target.generate(IDS[:1], **options)
    )


def test_a_peft_model():
    import peft

    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(tiny("Llama", num_hidden_layers=1), lora).eval()
    same(to_trt(model, Generation(2, 16), verify=False).simulated(), model)


@pytest.mark.parametrize(
    "family",
    ["mamba2", *(pytest.param(f, marks=pytest.mark.slow) for f in ("lfm2", "qwen3_next", "falcon_h1"))],
)
def test_recurrent_and_mixed_caches(family, tmp_path):
    model = libraries.decoder(family)[0]
    to_trt(model, Generation(4, 16)).save(tmp_path, simulation=True)
    m = converter.load(tmp_path).simulated()
    same(m, model)
    same(m, model, num_beams=2)


def test_a_window_that_only_the_models_own_cache_keeps_is_refused():
    with pytest.raises(ConversionError, match=r"drops all but the last 8 tokens.* max_tokens=8 or fewer"):
        to_trt(libraries.decoder("moshi")[0], Generation(2, 9), verify=False)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "depth"), [("gemma4_unified", {}), ("dbrx", {"n_layers": 1})])
def test_a_decoder_that_branches_still_writes_its_cache_in_place(family, depth):
    model = libraries.small_transformer(transformers.AutoModelForCausalLM, family, **depth)
    m = to_trt(model, Generation(2, 16), verify=False)
    same(m.simulated(), model)
    assert len(m.engines[0].in_place) == 2 * model.config.get_text_config().num_hidden_layers


def test_the_command_continues_a_prompt(tmp_path, capsys, no_gpu):
    (model, m), words = converted("GPT2"), ["[PAD]", "[CLS]", "[SEP]", "[UNK]", *map("w{}".format, range(44))]
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(words)})
    tokenizer.save_pretrained(tmp_path / "words")
    m.save(tmp_path / "lm", simulation=True)
    flags = ["--prompt", "w3 w7", "--tokenizer", str(tmp_path / "words"), "--max-new-tokens", "5"]
    assert main(["run", str(tmp_path / "lm"), *flags]) == 0
    want = model.generate(tokenizer("w3 w7", return_tensors="pt").input_ids, max_new_tokens=5)
    assert capsys.readouterr().out.strip() == tokenizer.decode(want[0], skip_special_tokens=True)


def _llava():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4, initializer_range=0.4)
    text = transformers.LlamaConfig(**DECODER | {"num_hidden_layers": 1})
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=47, initializer_range=0.4
    )
    return transformers.LlavaForConditionalGeneration(config).eval()


def _with_images(*rows):
    ids = torch.tensor(rows)
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "pixel_values": torch.randn(int((ids == 47).sum()) // 4, 3, 8, 8),
    }


def test_images_and_embeddings_in_the_prompt():
    model, image = _llava(), [47] * 4
    m = to_trt(model, Generation(2, 20, examples=[_with_images([1, *image, 5])])).simulated()
    same(m, model, _with_images([1, *image, 9, *image, 3], [0] * 5 + [1, *image, 7]))
    same(m, model)
    same(m, model, {"inputs_embeds": torch.randn(2, 3, 16)})
    with pytest.raises(InputError, match="3 places for the 4 features"):
        m(torch.tensor([[47] * 3]), pixel_values=torch.randn(1, 3, 8, 8))


def test_a_tower_is_never_dropped_in_silence():
    with pytest.warns(converter.ConversionWarning, match="without what reads pixel_values"):
        m = to_trt(model := _llava(), Generation(2, 16), verify=False).simulated()
    same(m, model)
    with pytest.raises(InputError, match="without what reads pixel_values"):
        m.generate(**_with_images([1, 47, 47, 47, 47]), max_new_tokens=2)


def test_verify_and_compare():
    model, m = converted("T5")
    assert converter.verify(m, model).shapes > 1
    with pytest.raises(converter.VerificationError):
        converter.verify(m, tiny("T5", initializer_factor=0.5))
    layers = converter.compare(tiny("GPT2"), Generation(1, 8), precision="fp16")
    assert not layers.wrong and "lm_head" in str(layers)


def test_the_benchmark_counts_tokens(fake_gpu):
    result = converter.benchmark(tiny("GPT2"), Generation(2, 8), warmup=0, runs=1, verify=False)
    assert result.speedup and result.engine.throughput == pytest.approx(8000 / result.engine.median_ms)


def test_dynamic_rope_converts_as_far_as_it_is_constant():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    model = tiny("Llama", num_hidden_layers=1, max_position_embeddings=16, rope_parameters=rope)
    same(m := to_trt(model, Generation(2, 16), verify=False).simulated(), model)
    with pytest.raises(InputError, match="From position 16"):
        m(IDS[:1, :1], position_ids=torch.tensor([[16]]))
    with pytest.raises(ConversionError, match=r"dynamic RoPE.*max_tokens=16"):
        to_trt(model, Generation(2, 17))
