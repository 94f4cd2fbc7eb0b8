"""The small U-Net that pipelines/train_restorer.py trains. It is here so that its runs can be loaded."""

import itertools

import torch
from torch import nn
from torch.nn import functional


def _block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1),
        nn.LeakyReLU(0.1),
        nn.Conv2d(outputs, outputs, 3, padding=1),
        nn.LeakyReLU(0.1),
    )


def enlarged(images: torch.Tensor, scale: int) -> torch.Tensor:
    return images if scale == 1 else functional.interpolate(images, scale_factor=scale, mode="bicubic")


class UNet(nn.Module):
    """Predicts a correction to its input, for images of any size."""

    def __init__(self, channels: int, scale: int) -> None:
        super().__init__()
        widths = [channels, 2 * channels, 4 * channels]
        self.scale = scale
        self.downs = nn.ModuleList(_block(*pair) for pair in itertools.pairwise([3, *widths]))
        self.ups = nn.ModuleList(_block(wide + narrow, narrow) for wide, narrow in itertools.pairwise(widths[::-1]))
        self.head = nn.Sequential(nn.Conv2d(channels, 3 * scale**2, 3, padding=1), nn.PixelShuffle(scale))
        if scale > 1:  # a random correction is so much worse than bicubic's error that training would only silence it
            for parameter in self.head.parameters():
                nn.init.zeros_(parameter)

    def forward(self, degraded: torch.Tensor) -> torch.Tensor:
        levels = [self.downs[0](degraded)]
        for down in list(self.downs)[1:]:
            levels.append(down(functional.max_pool2d(levels[-1], 2, ceil_mode=True)))
        features = levels.pop()
        for up in self.ups:
            finer = levels.pop()
            features = up(torch.cat([functional.interpolate(features, finer.shape[2:]), finer], dim=1))
        restored: torch.Tensor = enlarged(degraded, self.scale) + self.head(features)
        return restored
