"""What common models of diffusers need, as their sizes depend on one another or have no default.

For each: changes to its configuration, and a function from a batch size and a side to further arguments.
"""

from __future__ import annotations

import torch


def _text(width, name="encoder_hidden_states"):
    return lambda batch, side: {name: torch.randn(batch, 5, width)}


def _image_sizes(batch, side):
    return {name: torch.full((batch, 2), 128.0) for name in ("original_size", "target_size", "crop_coords")}


def _video(channels, frames, scale=1, name="sample"):
    return lambda batch, side: {name: torch.randn(batch, channels, frames, scale * side, scale * side)}


def _tokens(width):
    return lambda batch, side: {"hidden_states": torch.randn(batch, 64, width)}


def _qwen(batch, side):
    return _tokens(64)(batch, side) | {
        "img_shapes": [[(1, 8, 8)]],
        "controlnet_cond": torch.randn(batch, 64, 64),
    }


_CAPTIONED = {"caption_channels": 32, "cross_attention_dim": 64, "attention_head_dim": 32}
_SD3 = {"caption_projection_dim": 128, "num_layers": 2, "joint_attention_dim": 32}
_SANA = _CAPTIONED | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 32}
_PATCHED = {"in_channels": 4, "out_channels": 4, "patch_size": 2}
_LEVELS = {"attention_head_dim": 8, "cross_attention_dim": 32}

#: PyTorch itself fails on these unless the height is the width.
SQUARE = ("DiTTransformer2DModel",)

SETTINGS = {
    "AllegroTransformer3DModel": (
        _CAPTIONED | {"attention_head_dim": 48, "cross_attention_dim": 96},
        _text(32),
    ),
    "AuraFlowTransformer2DModel": ({"attention_head_dim": 32, "caption_projection_dim": 64}, None),
    "AutoencoderDC": ({}, lambda batch, side: {"sample": torch.randn(batch, 3, 4 * side, 4 * side)}),
    "AutoencoderKLLTX2Video": (
        {
            "block_out_channels": (32, 64, 128, 256),
            "decoder_block_out_channels": (32, 64, 128),
            "latent_channels": 8,
        },
        _video(3, 9, 4),
    ),
    "AutoencoderKLMochi": ({}, _video(3, 7)),
    "AutoencoderOobleck": (
        {"encoder_hidden_size": 8, "decoder_channels": 8, "decoder_input_channels": 4},
        lambda batch, side: {"sample": torch.randn(batch, 2, 256 * side)},
    ),
    "CogVideoXTransformer3DModel": ({"max_text_seq_length": 5, "sample_frames": 1}, None),
    "CogView3PlusTransformer2DModel": ({}, _image_sizes),
    "CogView4Transformer2DModel": ({}, _image_sizes),
    "ControlNetUnionModel": (
        _LEVELS | {"addition_time_embed_dim": 8, "num_trans_channel": 32, "num_proj_channel": 32},
        lambda batch, side: {
            "controlnet_cond": [torch.randn(batch, 3, 8 * side, 8 * side)],
            "control_type": torch.eye(6)[[1] * batch],
            "control_type_idx": [1],
        },
    ),
    "CosmosTransformer3DModel": (
        {},
        lambda batch, side: {"padding_mask": torch.rand(1, 1, side, side).round()},
    ),
    "EasyAnimateTransformer3DModel": (_PATCHED | {"mmdit_layers": 1}, None),
    "Flux2Transformer2DModel": (
        {"joint_attention_dim": 32},
        lambda batch, side: {"img_ids": torch.rand(4 * side, 4).mul(8).floor(), "txt_ids": torch.zeros(5, 4)},
    ),
    "HunyuanDiT2DModel": (
        {
            "in_channels": 4,
            "patch_size": 2,
            "hidden_size": 176,
            "text_len": 5,
            "text_len_t5": 5,
            "num_layers": 4,
        },
        lambda batch, side: (
            _text(2048, "encoder_hidden_states_t5")(batch, side)
            | {
                name: torch.ones(batch, 5).long()
                for name in ("text_embedding_mask", "text_embedding_mask_t5")
            }
            | {"image_meta_size": torch.rand(batch, 6), "style": torch.zeros(batch).long()}
        ),
    ),
    "I2VGenXLUNet": (
        _LEVELS,
        lambda batch, side: (
            _video(4, 2)(batch, side)
            | _video(4, 2, name="image_latents")(batch, side)
            | {"fps": torch.full((batch,), 8.0), "image_embeddings": torch.randn(batch, 32)}
        ),
    ),
    "LTXVideoTransformer3DModel": (
        _CAPTIONED,
        lambda batch, side: _tokens(128)(batch, side) | {"num_frames": 1, "height": 8, "width": 8},
    ),
    "LatteTransformer3DModel": (
        _CAPTIONED
        | _PATCHED
        | {"video_length": 2, "norm_type": "ada_norm_single", "num_embeds_ada_norm": 1000},
        _video(4, 2, name="hidden_states"),
    ),
    "Lumina2Transformer2DModel": ({"hidden_size": 192, "num_kv_heads": 1}, None),
    "MochiTransformer3DModel": ({"text_embed_dim": 64, "pooled_projection_dim": 32, "num_layers": 2}, None),
    "PRXTransformer2DModel": ({"hidden_size": 128}, None),
    "PixArtTransformer2DModel": (_CAPTIONED | {"sample_size": 16}, None),
    "PriorTransformer": (
        {"num_embeddings": 5},
        lambda batch, side: (
            _text(768)(batch, side)
            | {name: torch.randn(batch, 768) for name in ("hidden_states", "proj_embedding")}
        ),
    ),
    "QwenImageControlNetModel": ({}, _qwen),
    "QwenImageTransformer2DModel": ({}, _qwen),
    "SD3ControlNetModel": (_SD3, None),
    "SD3Transformer2DModel": (_SD3, None),
    "SanaControlNetModel": (_SANA, None),
    "SanaTransformer2DModel": (_SANA, None),
    "SanaVideoTransformer3DModel": (_SANA, None),
    "StableAudioDiTModel": (
        {"num_key_value_attention_heads": 1},
        lambda batch, side: {
            "hidden_states": torch.randn(batch, 64, side),
            "global_hidden_states": torch.randn(batch, 1, 1536),
        },
    ),
    "StableCascadeUNet": (
        {"num_attention_heads": (2, 2), "conditioning_dim": 32},
        lambda batch, side: {
            "timestep_ratio": torch.rand(batch),
            "clip_text_pooled": torch.randn(batch, 1, 1280),
        },
    ),
    "Transformer2DModel": ({"in_channels": 32, "cross_attention_dim": 32}, None),
    "TransformerTemporalModel": ({"in_channels": 32}, None),
    "UNet1DModel": (
        {"extra_in_channels": 64},
        lambda batch, side: {"sample": torch.randn(batch, 2, 8 * side)},
    ),
    "UNet3DConditionModel": (_LEVELS, _video(4, 2)),
    "UNetSpatioTemporalConditionModel": (
        {"num_attention_heads": 2},
        lambda batch, side: {
            "sample": torch.randn(batch, 2, 8, side, side),
            "encoder_hidden_states": torch.randn(batch, 1, 1024),
            "added_time_ids": torch.rand(batch, 3),
        },
    ),
    "UVit2DModel": (
        {"hidden_size": 32, "in_channels": 32, "block_out_channels": 32, "block_num_heads": 2},
        lambda batch, side: (
            _text(768)(batch, side)
            | {"input_ids": torch.randint(8000, (batch, side, side))}
            | {"pooled_text_emb": torch.randn(batch, 768), "micro_conds": torch.rand(batch, 5)}
        ),
    ),
    "WanVACETransformer3DModel": ({"vace_layers": [0]}, _video(96, 1, name="control_hidden_states")),
}
