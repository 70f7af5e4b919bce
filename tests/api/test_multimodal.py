"""Images and audio in the prompt of `generate`."""

import pytest
import torch
import transformers

import converter
from converter import Generation, InputError, to_trt

from .test_generation import DECODER, same

TEXT = DECODER | {"num_hidden_layers": 1}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = TOWER | {"image_size": 8, "patch_size": 4, "initializer_range": 0.4}
ITEM = [46, 47, 47, 47, 47, 45]


def qwen():
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 100.0}
    text = TEXT | {"hidden_size": 32, "rope_parameters": rope}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "window_size": 4, "fullatt_block_indexes": [1], "initializer_range": 0.4}
    ids = {"image_token_id": 47, "video_token_id": 44, "vision_start_token_id": 46, "vision_end_token_id": 45}

    def items(ids, count):
        grid = torch.tensor([[1, 4, 4]] * count)
        return {
            "pixel_values": torch.randn(16 * count, 24),
            "image_grid_thw": grid,
            "mm_token_type_ids": (ids == 47).int(),
        }

    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **ids)
    return transformers.Qwen2_5_VLForConditionalGeneration(config), items


def gemma():
    config = transformers.Gemma3Config(
        text_config=TEXT
        | {
            "num_hidden_layers": 2,
            "sliding_window": 3,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        vision_config=VISION,
        mm_tokens_per_image=4,
        image_token_index=47,
        boi_token_index=46,
        eoi_token_index=45,
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model, lambda ids, count: {
        "pixel_values": torch.randn(count, 3, 8, 8),
        "token_type_ids": (ids == 47).long(),
    }


def smol():
    def items(ids, count):
        real = torch.arange(int((each := (ids == 47).sum(1) // 4).max())) < each[:, None]
        mask = torch.ones(*real.shape, 8, 8, dtype=torch.bool)
        mask[-1, :, 4:] = False
        return {
            "pixel_values": torch.randn(*real.shape, 3, 8, 8) * real[..., None, None, None],
            "pixel_attention_mask": mask,
        }

    text = TEXT | {"model_type": "llama"}
    config = transformers.SmolVLMConfig(
        text_config=text, vision_config=VISION, image_token_id=47, scale_factor=1, pad_token_id=0
    )
    return transformers.SmolVLMForConditionalGeneration(config), items


def voxtral():
    audio = TOWER | {
        "intermediate_size": 32,
        "num_mel_bins": 6,
        "max_source_positions": 8,
        "initializer_range": 0.4,
    }
    config = transformers.VoxtralConfig(text_config=TEXT, audio_config=audio, audio_token_id=47)
    return transformers.VoxtralForConditionalGeneration(config), lambda ids, count: {
        "input_features": torch.randn(count, 6, 16)
    }


def prompt(items, *rows):
    ids = torch.tensor(rows)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), **items(ids, int((ids == 47).sum()) // 4)}


@pytest.mark.parametrize(
    "make", [qwen, *(pytest.param(f, marks=pytest.mark.slow) for f in (gemma, smol, voxtral))]
)
def test_they_give_pytorchs_tokens(make, tmp_path):
    model, items = make()
    sizes = Generation(2, 24, examples=[prompt(items, [1, *ITEM, 5])])
    to_trt(model.eval(), sizes, verify=make is not qwen).save(tmp_path, simulation=True)
    m, given = (
        converter.load(tmp_path).simulated(),
        prompt(items, [1, *ITEM, 9, *ITEM, 3], [0] * 7 + [1, *ITEM, 7]),
    )
    same(m, model)
    same(m, model, given)
    same(m, model, prompt(items, [1, 8, *ITEM, 5]), num_beams=2)
    real = given["attention_mask"].bool()
    torch.testing.assert_close(m(**given).logits[real], model(**given).logits[real], atol=1e-3, rtol=0)
    if make is qwen:
        with pytest.raises(InputError, match=r"image_grid_thw of \[1, 4, 4\].*Resize"):
            m.generate(**given | {"image_grid_thw": torch.tensor([[1, 2, 8]] * 3)}, max_new_tokens=1)
