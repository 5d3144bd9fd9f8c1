"""facebook/detr-resnet-50, fetched and exported as a user would."""

import re

import numpy as np
import onnx
import pytest
from support import assert_agrees, normal

pytestmark = pytest.mark.long

_TIMM_TO_TRANSFORMERS = {
    r"^conv1": "embedder.embedder.convolution",
    r"^bn1": "embedder.embedder.normalization",
    r"^layer(\d)": lambda match: f"encoder.stages.{int(match[1]) - 1}.layers",
    r"conv(\d)": lambda match: f"layer.{int(match[1]) - 1}.convolution",
    r"bn(\d)": lambda match: f"layer.{int(match[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


def detr():
    """With its backbone's weights in the ResNet of transformers, since timm needs torchvision."""
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    name, backbone = "facebook/detr-resnet-50", transformers.ResNetConfig(out_features=["stage4"])
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    model, weights = transformers.DetrForObjectDetection.from_pretrained(name, config=config), {}
    for key, tensor in load_file(hf_hub_download(name, "model.safetensors")).items():
        if (key := key.partition("conv_encoder.model.")[2]) and "num_batches" not in key:
            for pattern, replacement in _TIMM_TO_TRANSFORMERS.items():
                key = re.sub(pattern, replacement, key)
            weights[key] = tensor
    model.model.backbone.model.load_state_dict(weights)
    return model.eval()


@pytest.mark.filterwarnings("ignore")
def test_detr(tmp_path):
    torch = pytest.importorskip("torch", reason="needs torch")
    axes = {0: "batch", -2: "height", -1: "width"}
    inputs = {"pixel_values": torch.zeros(2, 3, 96, 128), "pixel_mask": torch.ones(2, 96, 128, dtype=torch.int64)}
    dynamic_axes = {name: {axis % x.ndim: axes[axis] for axis in axes} for name, x in inputs.items()}
    path = tmp_path / "detr.onnx"
    options = {"input_names": list(inputs), "dynamic_axes": dynamic_axes, "opset_version": 17, "dynamo": False}
    torch.onnx.export(detr(), tuple(inputs.values()), path, **options)

    def images(batch, height, width):
        mask = np.ones((batch, height, width), np.int64)
        mask[1:, :, width // 2 :] = 0
        return {"pixel_values": normal(batch, 3, height, width), "pixel_mask": mask}

    assert_agrees(onnx.load(path), images(1, 224, 320), images(2, 97, 131), tolerance=2e-4)
