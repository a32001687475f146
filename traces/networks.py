"""The networks behind the recorded traces, in plain torch.nn."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def _conv_relu(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2), nn.ReLU(inplace=True)]


def _classifier(features: int, hidden: int, classes: int) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs in (features, hidden):
        layers += [nn.Linear(inputs, hidden), nn.ReLU(inplace=True), nn.Dropout()]
    return [*layers, nn.Linear(hidden, classes)]


def alexnet(classes: int = 1000, hidden: int = 4096) -> nn.Sequential:
    """The one-tower AlexNet, for 224x224 images."""
    return nn.Sequential(
        nn.Conv2d(3, 64, 11, stride=4, padding=2),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2),
        *_conv_relu(64, 192, 5),
        nn.MaxPool2d(3, 2),
        *_conv_relu(192, 384, 3),
        *_conv_relu(384, 256, 3),
        *_conv_relu(256, 256, 3),
        nn.MaxPool2d(3, 2),
        *_classifier(256 * 6 * 6, hidden, classes),
    )


def vgg_a(classes: int = 1000, hidden: int = 4096, image: int = 224) -> nn.Sequential:
    layers: list[nn.Module] = []
    channels = 3
    for stage in ([64], [128], [256, 256], [512, 512], [512, 512]):
        for width in stage:
            layers += _conv_relu(channels, width, 3)
            channels = width
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, *_classifier(channels * (image // 32) ** 2, hidden, classes))


class Inception(nn.Module):
    def __init__(
        self, inputs: int, ones: int, threes: tuple[int, int], fives: tuple[int, int], pooled: int
    ) -> None:
        super().__init__()
        branches = [
            _conv_relu(inputs, ones, 1),
            _conv_relu(inputs, threes[0], 1) + _conv_relu(*threes, 3),
            _conv_relu(inputs, fives[0], 1) + _conv_relu(*fives, 5),
            [nn.MaxPool2d(3, 1, padding=1), *_conv_relu(inputs, pooled, 1)],
        ]
        self.branches = nn.ModuleList(nn.Sequential(*layers) for layers in branches)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.branches], dim=1)


def googlenet(classes: int = 1000) -> nn.Sequential:
    """Without the auxiliary classifiers and local response normalisation."""
    return nn.Sequential(
        *_conv_relu(3, 64, 7, stride=2),
        nn.MaxPool2d(3, 2, padding=1),
        *_conv_relu(64, 64, 1),
        *_conv_relu(64, 192, 3),
        nn.MaxPool2d(3, 2, padding=1),
        Inception(192, 64, (96, 128), (16, 32), 32),
        Inception(256, 128, (128, 192), (32, 96), 64),
        nn.MaxPool2d(3, 2, padding=1),
        Inception(480, 192, (96, 208), (16, 48), 64),
        Inception(512, 160, (112, 224), (24, 64), 64),
        Inception(512, 128, (128, 256), (24, 64), 64),
        Inception(512, 112, (144, 288), (32, 64), 64),
        Inception(528, 256, (160, 320), (32, 128), 128),
        nn.MaxPool2d(3, 2, padding=1),
        Inception(832, 256, (160, 320), (32, 128), 128),
        Inception(832, 384, (192, 384), (48, 128), 128),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(0.4),
        nn.Linear(1024, classes),
    )


def _conv3(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)


def _norm_relu(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, preactivation: bool) -> None:
        super().__init__()
        stride = outputs // inputs
        core = [_conv3(inputs, outputs, stride), *_norm_relu(outputs), _conv3(outputs, outputs)]
        layers = _norm_relu(inputs) + core if preactivation else [*core, nn.BatchNorm2d(outputs)]
        self.body = nn.Sequential(*layers)
        self.shortcut = (
            nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride, bias=False)
        )
        self.finish = nn.Identity() if preactivation else nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.finish(self.body(x).add_(self.shortcut(x)))


def resnet(depth: int = 110, classes: int = 10, preactivation: bool = False) -> nn.Sequential:
    """A CIFAR ResNet of depth 6n + 2, for 32x32 images."""
    if depth < 8 or depth % 6 != 2:
        raise ValueError(f"the depth must be 6n + 2, such as 20 or 110, not {depth}")
    widths = [width for width in (16, 32, 64) for _ in range(depth // 6)]
    blocks = [
        ResidualBlock(inputs, outputs, preactivation)
        for inputs, outputs in zip([16, *widths], widths, strict=False)
    ]
    body = blocks + _norm_relu(64) if preactivation else _norm_relu(16) + blocks
    return nn.Sequential(
        _conv3(3, 16), *body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes)
    )


def _double_conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        _conv3(inputs, outputs),
        *_norm_relu(outputs),
        _conv3(outputs, outputs),
        *_norm_relu(outputs),
    )


class UNet(nn.Module):
    def __init__(self, classes: int = 2, width: int = 64, levels: int = 4) -> None:
        super().__init__()
        widths = [width << level for level in range(levels)]
        self.first = _double_conv(3, width)
        self.down = nn.ModuleList(_double_conv(w, 2 * w) for w in widths)
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[::-1])
        self.up = nn.ModuleList(_double_conv(2 * w, w) for w in widths[::-1])
        self.last = nn.Conv2d(width, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.first(x), []
        for down in self.down:
            skips.append(x)
            x = down(functional.max_pool2d(x, 2))
        for enlarge, up in zip(self.enlarge, self.up, strict=True):
            x = up(torch.cat([skips.pop(), enlarge(x)], dim=1))
        return self.last(x)


class UnrolledLSTM(nn.Module):
    """A language model that calls its cells once for each token: (batch, time) to logits."""

    def __init__(self, vocabulary: int = 10_000, width: int = 1024, layers: int = 2) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.cells = nn.ModuleList(nn.LSTMCell(width, width) for _ in range(layers))
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        states, outputs = [None] * len(self.cells), []
        for x in self.embed(tokens).unbind(dim=1):
            for layer, cell in enumerate(self.cells):
                x, _ = states[layer] = cell(x, states[layer])
            outputs.append(x)
        return self.head(torch.stack(outputs, dim=1))


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.query_key_value = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.query_key_value(x).chunk(3, dim=-1)
        by_head = [part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts]
        attended = functional.scaled_dot_product_attention(*by_head, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class GPT(nn.Module):
    """GPT-2's shape, at its smallest size by default: (batch, time) to logits."""

    def __init__(
        self,
        vocabulary: int = 50_304,
        context: int = 1024,
        width: int = 768,
        layers: int = 12,
        heads: int = 12,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.position = nn.Embedding(context, width)
        self.blocks = nn.Sequential(
            *(TransformerBlock(width, heads, dropout) for _ in range(layers))
        )
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.embed.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens) + self.position.weight[: tokens.shape[1]]
        return functional.linear(self.norm(self.blocks(x)), self.embed.weight)


class Checkpointed(nn.Module):
    """Layers in sequence under `torch.utils.checkpoint`, in segments of `length`."""

    def __init__(self, layers: nn.Sequential, length: int) -> None:
        super().__init__()
        starts = range(0, len(layers), length)
        self.segments = nn.ModuleList(layers[start : start + length] for start in starts)

    def forward(self, x: Tensor) -> Tensor:
        for segment in self.segments[:-1]:
            x = checkpoint(segment, x, use_reentrant=False)
        return self.segments[-1](x)
