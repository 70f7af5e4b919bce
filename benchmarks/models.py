"""The models of the kernel benchmark: the zoo, diffusion and detection. Weights are random."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable

import torch
from torch import nn

from tests.cases.case import Case, Net
from tests.cases.zoo import ZOO, settle


def _case(call: Callable[..., object], part: nn.Module, *inputs: torch.Tensor) -> Case:
    return Case(Net(lambda self, *args: call(self.part, *args), part=part).eval(), inputs)


def sd_unet() -> Case:
    """Stable Diffusion's blocks, at two levels."""
    from diffusers import UNet2DConditionModel

    unet = UNet2DConditionModel(
        block_out_channels=(128, 256),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        attention_head_dim=4,
        cross_attention_dim=256,
    )
    inputs = torch.randn(2, 4, 32, 32), torch.tensor([500, 500]), torch.randn(2, 77, 256)
    return _case(lambda unet, *args: unet(*args).sample, unet, *inputs)


def dit() -> Case:
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(num_attention_heads=6, attention_head_dim=64, num_layers=4)
    inputs = torch.randn(2, 4, 32, 32), torch.tensor([500, 500]), torch.tensor([3, 7])
    return _case(lambda model, *args: model(*args).sample, model, *inputs)


def vae_decoder() -> Case:
    from diffusers import AutoencoderKL

    vae = AutoencoderKL(
        block_out_channels=(64, 128, 128),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
    )
    return Case(vae.decoder.eval(), (torch.randn(1, 4, 32, 32),))


def detr() -> Case:
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    model = DetrForObjectDetection(DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"])))
    inputs = torch.randn(1, 3, 480, 640), torch.ones(1, 480, 640, dtype=torch.int64)
    return _case(lambda model, *args: model(*args).to_tuple()[:2], model, *inputs)


def yolo() -> Case:
    """YOLOv8n as Ultralytics exports it, with no NMS."""
    from ultralytics.nn.tasks import DetectionModel

    inputs = (torch.rand(1, 3, 640, 640),)
    model = settle(DetectionModel("yolov8n.yaml", verbose=False), inputs).fuse(verbose=False)
    model.model[-1].export, model.model[-1].format = True, "engine"
    model(*inputs)  # which makes its anchors
    return Case(model, inputs)


def _seeded(make: Callable[[], Case]) -> Callable[[], Case]:
    def build() -> Case:
        torch.manual_seed(0)
        return make()

    return build


_MORE = [sd_unet, dit, vae_decoder, detr, *[yolo] * bool(importlib.util.find_spec("ultralytics"))]
MODELS = ZOO | {make.__name__: _seeded(make) for make in _MORE}
