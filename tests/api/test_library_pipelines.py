"""Converted modules in the pipelines of diffusers, Transformers and Ultralytics."""

import copy
import json

import diffusers
import numpy as np
import peft
import pytest
import torch
import transformers

import converter
from converter import Generation, Input, InputError, record, to_trt
from converter.cli import main
from tests.support import assert_near

from .test_pipelines import TEXT, small_stable_diffusion

slow = pytest.mark.slow
BLOCKS = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4}
BLOCKS |= {
    "down_block_types": ("DownBlock2D", "DownBlock2D"),
    "cross_attention_dim": 16,
    "attention_head_dim": 2,
}


def swapped_in(pipe, name, *runs, **options):
    """Record the runs, convert that component, and compare the same runs. The last is not recorded."""
    pipe.set_progress_bar_config(disable=True)
    model = getattr(pipe, name).eval()
    for weight in (weight for weight in model.parameters() if weight.ndim > 1 and not weight.any()):
        torch.nn.init.normal_(weight, std=0.3)

    def run(given):
        return pipe(
            **given, num_inference_steps=2, generator=torch.Generator().manual_seed(0), output_type="latent"
        )[0]

    with record(model) as calls:
        wanted = [run(given) for given in runs[:-1] or runs]
    wanted += [run(given) for given in runs[-1:] if runs[1:]]
    setattr(pipe, name, m := to_trt(model, calls, verify=False, **options).simulated())
    assert_near([run(given) for given in runs], wanted)
    return m


def test_flux(tmp_path):
    sizes = {
        "attention_head_dim": 8,
        "num_attention_heads": 1,
        "joint_attention_dim": 8,
        "pooled_projection_dim": 8,
    }
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=0, axes_dims_rope=(2, 2, 4), **sizes
    )
    pipe = diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), *[None] * 5, model)
    given = {
        "prompt_embeds": torch.randn(1, 3, 8),
        "pooled_prompt_embeds": torch.randn(1, 8),
        "height": 32,
        "width": 32,
    }
    swapped_in(pipe, "transformer", given).save(tmp_path / "saved")
    assert isinstance(converter.load(tmp_path / "saved"), diffusers.FluxTransformer2DModel)
    with pytest.raises(InputError, match="built into the engine"):
        pipe.save_pretrained(tmp_path / "pipeline")


@slow
def test_wan():
    sizes = {"num_attention_heads": 1, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 8}
    model = diffusers.WanTransformer3DModel(in_channels=4, out_channels=4, num_layers=1, **sizes)
    pipe = diffusers.WanPipeline(
        None, None, None, diffusers.FlowMatchEulerDiscreteScheduler(), transformer=model
    )
    texts = {"prompt_embeds": torch.randn(1, 3, 8), "negative_prompt_embeds": torch.randn(1, 3, 8)}
    swapped_in(pipe, "transformer", texts | {"height": 32, "width": 32, "num_frames": 5})


@slow
def test_a_controlnet_in_sdxl_at_other_strengths():
    more = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 2,
        "projection_class_embeddings_input_dim": 16,
    }
    unet = diffusers.UNet2DConditionModel(
        sample_size=8, up_block_types=("UpBlock2D",) * 2, **BLOCKS, **more
    ).eval()
    control = diffusers.ControlNetModel(conditioning_embedding_out_channels=(4, 4), **BLOCKS, **more)
    parts = (
        small_stable_diffusion().vae,
        *[None] * 4,
        unet,
        control,
        diffusers.EulerDiscreteScheduler(steps_offset=1),
    )
    pipe = diffusers.StableDiffusionXLControlNetPipeline(*parts, add_watermarker=False)
    given = {"prompt_embeds": torch.randn(1, 3, 16), "pooled_prompt_embeds": torch.randn(1, 4)}
    given |= {"image": torch.rand(1, 3, 16, 16), "guidance_scale": 1.0}
    swapped_in(
        pipe,
        "controlnet",
        given | {"control_guidance_end": 0.5},
        given | {"controlnet_conditioning_scale": 0.3},
    )


@slow
def test_a_controlnet_in_sd3():
    sizes = {"sample_size": 8, "patch_size": 2, "in_channels": 4, "out_channels": 4, "num_layers": 2}
    sizes |= {"attention_head_dim": 4, "num_attention_heads": 2, "joint_attention_dim": 8}
    sizes |= {"caption_projection_dim": 8, "pooled_projection_dim": 8}
    vae = small_stable_diffusion().vae
    vae.register_to_config(shift_factor=0.0)
    models = diffusers.SD3Transformer2DModel(**sizes).eval(), diffusers.FlowMatchEulerDiscreteScheduler(), vae
    pipe = diffusers.StableDiffusion3ControlNetPipeline(
        *models, *[None] * 6, diffusers.SD3ControlNetModel(**sizes)
    )
    given = {
        "prompt_embeds": torch.randn(1, 3, 8),
        "pooled_prompt_embeds": torch.randn(1, 8),
        "guidance_scale": 1.0,
    }
    vae.quant_conv.bias.data[4:] = -100  # The pipeline samples the image's latents with no generator.
    swapped_in(pipe, "controlnet", given | {"control_image": torch.rand(1, 3, 16, 16)})


def _lora_file(folder, rank, targets):
    unet = small_stable_diffusion().unet
    unet.add_adapter(
        peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, init_lora_weights=False)
    )
    diffusers.StableDiffusionPipeline.save_lora_weights(folder, peft.get_peft_model_state_dict(unet))
    return {
        "pretrained_model_name_or_path_or_dict": folder,
        "weight_name": "pytorch_lora_weights.safetensors",
    }


def test_lora_files_scales_and_another_scheduler(tmp_path):
    pipes = pipe, _ = small_stable_diffusion(), small_stable_diffusion()
    large, small = _lora_file(tmp_path / "a", 4, ["to_q", "to_v"]), _lora_file(tmp_path / "b", 2, ["to_v"])
    for each in pipes:
        each.load_lora_weights(**large, adapter_name="large")
        each.scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    given = {"prompt": "a cat", "height": 16, "width": 16}
    scaled = [given | {"cross_attention_kwargs": {"scale": scale}} for scale in (1.0, 0.5, 2.5)]
    swapped_in(pipe, "unet", *scaled, swappable=["*.lora_*"])
    steps = [
        lambda each: (
            each.unload_lora_weights(),
            setattr(each, "scheduler", diffusers.DDIMScheduler(steps_offset=1)),
        ),
        lambda each: each.load_lora_weights(**small, adapter_name="small"),
        lambda each: each.set_adapters(["small"], [3.0]),
    ]
    seen = []
    for step in steps:
        for each in pipes:
            step(each)
            seen.append(
                each(
                    **scaled[1], num_inference_steps=1, generator=torch.manual_seed(0), output_type="latent"
                )[0]
            )
        assert_near(*seen[-2:])
    assert not seen[0].allclose(seen[2], atol=1e-3) and not seen[2].allclose(seen[4], atol=1e-3)
    pipe.load_lora_weights(**large, adapter_name="large")
    pipe.set_adapters(["small", "large"])
    with pytest.raises(InputError, match="rank of 6 together"):
        pipe(**scaled[1], num_inference_steps=1)


def test_wav2vec2_in_the_speech_pipeline(tmp_path):
    sizes = {"conv_dim": (4,), "conv_stride": (5,), "conv_kernel": (10,), "num_conv_pos_embedding_groups": 2}
    model = transformers.Wav2Vec2ForCTC(
        transformers.Wav2Vec2Config(**TEXT, **sizes, initializer_range=1.0)
    ).eval()
    (tmp_path / "vocab.json").write_text(json.dumps({chr(65 + i): i for i in range(32)}))
    parts = {"tokenizer": transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json")}
    parts["feature_extractor"] = transformers.Wav2Vec2FeatureExtractor()
    sound = np.random.default_rng(0).normal(size=200).astype("float32")
    with record(model) as calls:
        want = transformers.pipeline("automatic-speech-recognition", model, **parts)(sound)
    m = to_trt(model, calls, verify=False).simulated()
    assert transformers.pipeline("automatic-speech-recognition", m, **parts)(sound) == want and want["text"]


@slow
def test_whisper_in_the_speech_pipeline_with_its_five_beams():
    pipe = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny", dtype=torch.float32)
    sound, few = np.sin(np.arange(32000) ** 1.2 / 40).astype("float32"), {"max_new_tokens": 3}
    m = to_trt(pipe.model, Generation(max_tokens=16), verify=False).simulated()
    ours = transformers.pipeline(
        pipe.task, m, tokenizer=pipe.tokenizer, feature_extractor=pipe.feature_extractor
    )
    assert ours(sound, generate_kwargs=few) == pipe(sound, generate_kwargs=few)


@slow
def test_sam2_with_points_or_with_boxes():
    model = transformers.Sam2Model(transformers.Sam2Config()).eval()
    for weight in model.mask_decoder.parameters():
        torch.nn.init.normal_(weight, std=0.05)
    image = torch.randn(1, 3, 1024, 1024)
    prompts = (
        {"input_points": torch.rand(1, 1, 3, 2) * 900},
        {"input_boxes": torch.tensor([[[9.0, 9, 500, 700]]])},
    )
    with torch.no_grad(), record(model.mask_decoder) as calls:
        features = model.get_image_embeddings(image)
        wanted = [model(image_embeddings=features, **prompt).pred_masks for prompt in prompts]
    model.mask_decoder = to_trt(model.mask_decoder, calls, verify=False).simulated()
    with torch.no_grad():
        features = model.get_image_embeddings(image)  # which calls two children of the decoder
        got = [model(image_embeddings=features, **prompt).pred_masks for prompt in prompts]
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-3)


@slow
@pytest.mark.parametrize("task", ["", "-seg", "-pose", "-obb"])
def test_yolo_converts_cold_and_runs_in_its_predictor(task):
    ultralytics = pytest.importorskip("ultralytics")
    yolo = ultralytics.YOLO(f"yolo11n{task}.yaml")
    model, plain = yolo.model.eval(), ultralytics.YOLO(f"yolo11n{task}.yaml")
    for weight in (layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Conv2d)):
        weight.requires_grad and torch.nn.init.kaiming_normal_(weight)
    plain.model = copy.deepcopy(model)
    images = Input(
        min=(1, 3, 64, 64), max=(2, 3, 128, 128), example=torch.rand(1, 3, 96, 96), multiple_of={2: 32, 3: 32}
    )
    yolo.model = to_trt(model, images, precision="fp16").simulated()
    picture = np.random.default_rng(0).integers(255, size=(60, 120, 3), dtype=np.uint8)
    got, want = (
        each.predict(picture, imgsz=128, conf=1e-9, max_det=1, verbose=False)[0] for each in (yolo, plain)
    )
    torch.testing.assert_close(*((each.obb or each.boxes).conf for each in (got, want)), rtol=0.05, atol=0)


def test_the_command_line_takes_a_component_and_an_adapter_and_knows_the_usual_inputs(tmp_path):
    small_stable_diffusion().vae.save_pretrained(tmp_path / "pipe" / "vae")
    assert main(["check", f"hf:{tmp_path / 'pipe'}", "--arg", "subfolder=vae", "-i", "1x3x8x8"]) == 0
    transformers.BertModel(transformers.BertConfig(**TEXT, max_position_embeddings=16)).save_pretrained(
        tmp_path / "base"
    )
    lora = peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.BertModel.from_pretrained(tmp_path / "base"), lora).eval()
    model.save_pretrained(tmp_path / "adapter")
    assert (
        main(
            [
                "convert",
                f"hf:{tmp_path / 'adapter'}",
                "--simulation",
                "--no-verify",
                "-o",
                str(tmp_path / "out"),
            ]
        )
        == 0
    )
    ids = torch.randint(32, (3, 9))
    given = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0, "use_cache": False}
    torch.testing.assert_close(
        converter.load(tmp_path / "out").simulate(**given)[0], model(**given)[0], atol=1e-4, rtol=0
    )


@slow
def test_a_sentence_transformer_from_the_command_line_gives_its_embedding(tmp_path):
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["a cat", "two dogs in the garden"]
    assert main(["convert", f"hf:{name}", "--simulation", "--no-verify", "-o", str(tmp_path)]) == 0
    encoder = SentenceTransformer(name, device="cpu")
    given = encoder.tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
    got = converter.load(tmp_path).simulate(**given)["sentence_embedding"]
    torch.testing.assert_close(got, encoder.encode(texts, convert_to_tensor=True), atol=1e-4, rtol=0)
