"""Converted modules in the place of the originals, inside other libraries' pipelines."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import converter
from converter import Input, InputError, record, to_trt
from tests.support import assert_matches

TEXT = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


class Codec(nn.Module):
    rate = 16000

    def __init__(self):
        super().__init__()
        self.config = transformers.BertConfig(**TEXT, id2label={0: "a", 1: "b"})
        self.up, self.sizes, self.hidden = nn.Sequential(nn.Linear(2, 5)), {"hop": (4, 2)}, object()
        self.eval()

    def forward(self, x, window=(1, 2), dtype=torch.float32, scale=1.0):
        return transformers.modeling_outputs.BaseModelOutput(self.decode(x) * scale)

    def decode(self, z):
        return self.up(z).tanh()


@pytest.mark.parametrize("via", ["itself", "pickle", "load"])
def test_it_answers_as_the_model_does(via, tmp_path):
    model, x = Codec(), torch.randn(3, 2)
    (m := to_trt(model, x)).save(tmp_path, simulation=True)
    assert m.up[0].in_features == 2
    m = {"itself": m, "pickle": pickle.loads(pickle.dumps(m)), "load": converter.load(tmp_path)}[via]
    m = m.simulated()
    assert m.to("cpu").eval() is m and (m.dtype, m.device.type) == (torch.float32, "cpu")
    assert (m.rate, m.sizes, m.config.id2label) == (16000, {"hop": (4, 2)}, {0: "a", 1: "b"})
    assert type(m.config) is type(model.config) and not hasattr(m, "hidden")
    found = m(x, (1, 2), dtype=torch.float32, scale=1)
    assert type(found) is type(model(x))
    torch.testing.assert_close(found[0], model(x)[0])
    with pytest.raises(InputError, match="without the argument 'window'"):
        m(x, window=(2, 2))


def test_a_converted_method_takes_the_place_of_the_method(tmp_path):
    model, x = Codec(), torch.randn(3, 2)
    decode, want = to_trt(model.decode, x), model(x)[0]
    assert decode.report.model == "Codec.decode"
    converter.verify(decode, model.decode, x)
    decode.save(tmp_path, simulation=True)
    nn.init.zeros_(model.up[0].weight)
    for converted in (decode, converter.load(tmp_path)):
        model.decode = converted.simulated()
        torch.testing.assert_close(model(x)[0], want)


def small_stable_diffusion():
    import diffusers

    class Letters:
        model_max_length = 8

        def __call__(self, texts, **options):
            rows = [
                [ord(c) % 30 for c in text.ljust(7)[:7]] + [31]
                for text in ([texts] if isinstance(texts, str) else texts)
            ]
            return transformers.BatchEncoding({"input_ids": torch.tensor(rows)})

        def tokenize(self, text):
            return []

    torch.manual_seed(0)
    small = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        **small,
    )
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    text = transformers.CLIPTextModel(transformers.CLIPTextConfig(**TEXT, bos_token_id=0, eos_token_id=31))
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = (
        diffusers.AutoencoderKL(**small, **blocks).eval(),
        text.eval(),
        Letters(),
        unet.eval(),
        scheduler,
    )
    pipe = diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _draw(pipe, prompt, height):
    generator = torch.Generator().manual_seed(0)
    return pipe(
        prompt, height=height, width=16, num_inference_steps=2, generator=generator, output_type="pt"
    ).images


@pytest.mark.slow
def test_stable_diffusion_at_two_sizes_and_with_another_adapter(fake_gpu):
    import peft

    pipe = small_stable_diffusion()
    pipe.unet.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
    original = copy.deepcopy(pipe)
    with (
        record(pipe.text_encoder) as texts,
        record(pipe.unet.eval()) as steps,
        record(pipe.vae.decode) as latents,
    ):
        wanted = [_draw(pipe, "a cat", 16), _draw(pipe, "a dog", 24)]
    converted = (
        to_trt(pipe.text_encoder, texts),
        to_trt(pipe.unet, steps, swappable=["*.lora_*"]),
        to_trt(pipe.vae.decode, latents),
    )
    adapter = {name: torch.randn_like(t) for name, t in original.unet.state_dict().items() if "lora_" in name}
    original.unet.load_state_dict(adapter, strict=False)

    pipe.text_encoder, pipe.unet, pipe.vae.decode = (part.simulated() for part in converted)
    torch.testing.assert_close(
        [_draw(pipe, "a cat", 16), _draw(pipe, "a dog", 24)], wanted, atol=1e-4, rtol=0
    )
    pipe.text_encoder, pipe.unet, pipe.vae.decode = converted
    pipe.unet.load_weights(adapter)
    torch.testing.assert_close(
        other := _draw(pipe, "a cat", 16), _draw(original, "a cat", 16), atol=1e-4, rtol=0
    )
    assert (other - wanted[0]).abs().max() > 1e-2
    for part in converted:
        part.close()


def test_a_sentence_transformer(tmp_path, fake_gpu):
    from sentence_transformers import SentenceTransformer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    transformers.BertModel(transformers.BertConfig(**TEXT)).save_pretrained(tmp_path)
    encoder, texts = SentenceTransformer(str(tmp_path), device="cpu"), ["a b c", "d", "e f a b"]
    holder = next(name for name, child in encoder[0].named_children())
    with record(getattr(encoder[0], holder)) as calls:
        encoder.encode(["a"]), encoder.encode(["a b c d e f", "b", "c"])
    want, m = encoder.encode(texts), to_trt(getattr(encoder[0], holder), calls)
    for converted in (m.simulated(), m):
        setattr(encoder[0], holder, converted)
        torch.testing.assert_close(encoder.encode(texts), want, atol=1e-5, rtol=0)
    m.close()


@pytest.mark.parametrize("family", ["Mamba", pytest.param("FalconMamba", marks=pytest.mark.slow)])
def test_mamba_with_a_dynamic_length(family):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        vocab_size=16, hidden_size=8, state_size=4, num_hidden_layers=1, use_cache=False
    )
    model, ids = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.randint(16, (2, 21))
    m = to_trt(model, Input(min=(1, 1), max=(2, 21), example=ids))
    for length in (1, 2, 17):
        assert_matches(m, model, ids[:, :length])
