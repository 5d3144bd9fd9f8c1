"""More architectures, to find the cliffs that the yardstick models of zoo.py hide. All have seeded weights.

python benchmarks/wider_zoo.py DIR [NAME ...]
"""

from __future__ import annotations

from pathlib import Path

import torch
import transformers
import zoo
from torch import nn
from torch.nn import functional
from zoo import Feeds, calibrated, export, first_output, image_model, model, normal, tokens

zoo.MODELS.clear()
ANY_IMAGE = {"image": {0: "batch", 2: "height", 3: "width"}}


def seeded(name: str, **options: object) -> nn.Module:
    kind = getattr(transformers, name)
    return kind(kind.config_class(**options))


@model
def convnext_tiny(path: Path) -> Feeds:
    """7x7 depthwise convolutions, and layer norms over the channels."""
    return image_model(seeded("ConvNextForImageClassification", layer_scale_init_value=0.1), path)


@model
def efficientnet_b0(path: Path) -> Feeds:
    """SiLU, squeeze-and-excitation, explicit padding and odd channel counts."""
    net = seeded("EfficientNetForImageClassification", width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280)
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.reset_parameters()
    return image_model(calibrated(net), path)


@model
def regnet_y(path: Path) -> Feeds:
    """Grouped convolutions, 8 channels to a group."""
    options = {"depths": [1, 3, 6, 6], "hidden_sizes": [48, 104, 208, 440], "groups_width": 8}
    return image_model(calibrated(seeded("RegNetForImageClassification", **options)), path)


@model
def segformer_b0(path: Path) -> Feeds:
    """Segmentation: attention over reduced keys, and bilinear resizing."""
    return image_model(seeded("SegformerForSemanticSegmentation", num_labels=19), path, 384)


@model
def swin_tiny(path: Path) -> Feeds:
    """Attention in shifted windows."""
    return export(
        first_output(seeded("SwinForImageClassification")), {"image": normal(1, 3, 224, 224)}, path, {}, dynamo=False
    )


@model
def wav2vec2(path: Path) -> Feeds:
    """Speech: strided and grouped 1-D convolutions and a group norm, before four transformer layers."""
    net = first_output(seeded("Wav2Vec2ForCTC", num_hidden_layers=4))
    return export(net, {"audio": normal(1, 32000)}, path, {"audio": {1: "samples"}}, dynamo=False)


@model
def gpt2_prefill(path: Path) -> Feeds:
    """Causal attention and the tanh form of GELU."""
    net = first_output(seeded("GPT2Model", n_layer=4, use_cache=False))
    return export(net, {"ids": tokens(1, 100)}, path, {"ids": {1: "length"}})


@model
def unet(path: Path) -> Feeds:
    """Group norms, transposed convolutions and skip connections, at any size of image."""

    def block(before: int, after: int) -> nn.Module:
        pairs = (before, after), (after, after)
        return nn.Sequential(*(x for a, b in pairs for x in (nn.Conv2d(a, b, 3, 1, 1), nn.GroupNorm(4, b), nn.SiLU())))

    class Level(nn.Module):
        def __init__(self, before: int, width: int, deeper: int) -> None:
            super().__init__()
            self.down, self.up = block(before, width), block(2 * width, width)
            self.inner = Level(width, 2 * width, deeper - 1) if deeper else block(width, 2 * width)
            self.grow = nn.ConvTranspose2d(2 * width, width, 2, 2)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            x = self.down(x)
            return self.up(torch.cat([x, self.grow(self.inner(functional.max_pool2d(x, 2)))], 1))

    net = nn.Sequential(Level(3, 20, 2), nn.Conv2d(20, 3, 1))
    return export(net, {"image": normal(1, 3, 192, 192)}, path, ANY_IMAGE, dynamo=False)


@model
def detector(path: Path) -> Feeds:
    """In the manner of YOLO: split and joined stages, pyramid pooling and a feature pyramid, at any size of image."""

    def unit(before: int, after: int, size: int = 1, stride: int = 1) -> nn.Module:
        return nn.Sequential(nn.Conv2d(before, after, size, stride, size // 2), nn.BatchNorm2d(after), nn.SiLU())

    class Stage(nn.Module):
        def __init__(self, before: int, width: int) -> None:
            super().__init__()
            self.enter, self.leave = unit(before, width), unit(3 * width // 2, width)
            self.inner = nn.Sequential(*(unit(width // 2, width // 2, 3) for _ in range(2)))

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            a, b = self.enter(x).chunk(2, 1)
            return self.leave(torch.cat([a, b, b + self.inner(b)], 1))

    class Detector(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.stem, self.pooled = unit(3, 16, 3, 2), unit(1024, 256)
            self.stages = nn.ModuleList(nn.Sequential(unit(n // 2, n, 3, 2), Stage(n, n)) for n in (32, 64, 128, 256))
            self.merges = nn.ModuleList(Stage(3 * n, n) for n in (128, 64))
            self.heads = nn.ModuleList(nn.Sequential(unit(n, 80, 3), nn.Conv2d(80, 85, 1)) for n in (256, 128, 64))

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            maps = [self.stem(x)]
            for stage in self.stages:
                maps.append(stage(maps[-1]))
            pyramid = [maps.pop()]
            for _ in range(3):
                pyramid.append(functional.max_pool2d(pyramid[-1], 5, 1, 2))
            levels = [self.pooled(torch.cat(pyramid, 1))]
            for merge in self.merges:
                levels.append(merge(torch.cat([functional.interpolate(levels[-1], scale_factor=2.0), maps.pop()], 1)))
            return torch.cat([head(x).flatten(2) for head, x in zip(self.heads, levels, strict=True)], 2).sigmoid()

    return export(calibrated(Detector(), 128), {"image": normal(1, 3, 416, 416)}, path, ANY_IMAGE, dynamo=False)


if __name__ == "__main__":
    zoo.main()
