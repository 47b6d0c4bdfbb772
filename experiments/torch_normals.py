"""Bae et al.'s network in plain PyTorch over timm's encoder, with the keys of their checkpoints.

It is the benchmark's baseline and the parity tests' reference. Each layer runs at the resolution
that the paper specifies.
"""

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional


def resize_features(x: Tensor, size: tuple[int, ...]) -> Tensor:
    return functional.interpolate(x, tuple(size), mode="bilinear", align_corners=True)


def apply_output_activation(output: Tensor) -> Tensor:
    vector, kappa_logit = output[:, :3], output[:, 3:]
    length = vector.square().sum(1, keepdim=True).sqrt()
    return torch.cat([vector / (length + 1e-10), functional.elu(kappa_logit) + 1.01], 1)


class Encoder(nn.Module):
    def __init__(self, name: str, pretrained: bool = False) -> None:
        super().__init__()
        self.original_model = timm.create_model(name, pretrained=pretrained, num_classes=0)

    def forward(self, image: Tensor) -> list[Tensor]:
        mean, deviation = image.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
        backbone = self.original_model
        x = backbone.bn1(
            backbone.conv_stem((image - mean[:, None, None]) / deviation[:, None, None])
        )
        stages = [x := stage(x) for stage in backbone.blocks]
        return [*stages[:3], stages[4], backbone.conv_head(stages[-1])]


class StandardisedConv(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        deviation, mean = torch.std_mean(self.weight, (1, 2, 3), keepdim=True)
        return functional.conv2d(x, (self.weight - mean) / (deviation + 1e-5), self.bias, padding=1)


class UpsampleBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, norm: str) -> None:
        super().__init__()
        self._net = nn.Sequential()
        for width in (in_channels, out_channels):
            if norm == "group":
                self._net.extend(
                    [StandardisedConv(width, out_channels, 3), nn.GroupNorm(8, out_channels)]
                )
            else:
                self._net.extend(
                    [nn.Conv2d(width, out_channels, 3, padding=1), nn.BatchNorm2d(out_channels)]
                )
            self._net.append(nn.LeakyReLU(inplace=True))

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        return self._net(torch.cat([resize_features(coarse, skip.shape[2:]), skip], 1))


class PixelConv(nn.Conv1d):
    """Has the checkpoints' `Conv1d` weights, but takes images, so it supports channels-last."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.conv2d(x, self.weight[..., None], self.bias)


def build_mlp(in_channels: int, hidden: int) -> nn.Sequential:
    layers = nn.Sequential()
    for width in (in_channels, hidden, hidden):
        layers.extend([PixelConv(width, hidden, 1), nn.ReLU(inplace=True)])
    return layers.append(PixelConv(hidden, 4, 1))


class Network(nn.Module):
    def __init__(
        self,
        encoder: str = "tf_efficientnet_b5",
        widths: tuple[int, ...] = (2048, 1024, 512, 256, 128),
        norm: str = "group",
        hidden: int | None = 128,  # None is the plain baseline.
    ) -> None:
        super().__init__()
        self.encoder = Encoder(encoder)
        backbone = self.encoder.original_model
        skips = [backbone.feature_info[level]["num_chs"] for level in (3, 2, 1, 0)]
        layers = {"conv2": nn.Conv2d(backbone.conv_head.out_channels, widths[0], 1)}
        for i, skip in enumerate(skips):
            layers[f"up{i + 1}"] = UpsampleBlock(widths[i] + skip, widths[i + 1], norm)
        if hidden:
            layers["out_conv_res8"] = nn.Conv2d(widths[2], 4, 3, padding=1)
            for scale, width in zip((4, 2, 1), widths[2:], strict=True):
                layers[f"out_conv_res{scale}"] = build_mlp(width + 4, hidden)
        else:
            layers["conv3"] = nn.Conv2d(widths[4], 4, 3, padding=1)
        self.decoder = nn.ModuleDict(layers)

    def forward(self, image: Tensor, sampled: list[Tensor] | None = None) -> list[Tensor]:
        """Returns each level's (N, 4, h, w) normals and kappa. `sampled` masks the refinement."""
        *skips, x = self.encoder(image)
        x, size = self.decoder["conv2"](x), image.shape[2:]
        levels = [x := self.decoder[f"up{i + 1}"](x, skip) for i, skip in enumerate(skips[::-1])]
        if "conv3" in self.decoder:
            output = functional.interpolate(
                self.decoder["conv3"](levels[-1]), size, mode="bilinear"
            )
            return [apply_output_activation(output)]
        maps = [apply_output_activation(self.decoder["out_conv_res8"](levels[1]))]
        for i, grid in enumerate([levels[2].shape[2:], levels[3].shape[2:], size]):
            inputs = resize_features(torch.cat([levels[i + 1], maps[-1]], 1), grid)
            refined = apply_output_activation(self.decoder[f"out_conv_res{4 >> i}"](inputs))
            maps.append(torch.where(sampled[i], refined, inputs[:, -4:]) if sampled else refined)
        return maps
