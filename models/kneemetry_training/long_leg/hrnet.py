"""HRNet (Sun et al. 2019): parallel branches at four resolutions, whose features are fused after every module.

The parameter names are those of the published ImageNet checkpoints, so HRNet-W18 weights can initialise any size.
"""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class HRNetSize:
    """The channel count of each branch, and the numbers of blocks and modules."""

    widths: tuple[int, ...]
    stem_width: int
    stem_blocks: int
    blocks: int
    modules: tuple[int, int, int]


IMAGENET_CHECKPOINT = "timm/hrnet_w18.ms_aug_in1k"
W18 = HRNetSize((18, 36, 72, 144), 64, 4, 4, (1, 4, 3))
W18_SMALL = HRNetSize((16, 32, 64, 128), 32, 1, 2, (1, 1, 1))
W24_SMALL = HRNetSize((24, 48, 72, 104), 24, 1, 2, (1, 2, 2))


def build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, *, relu: bool = True
) -> nn.Sequential:
    """Return a convolution with batch normalisation, followed by a ReLU if `relu` is true."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), *([nn.ReLU(inplace=True)] if relu else []))


class _BasicBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = build_conv_block(width, width, relu=False)
        self.conv2, self.bn2 = build_conv_block(width, width, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(x + self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())), inplace=True)


class _Bottleneck(nn.Module):
    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = build_conv_block(in_channels, width, 1, relu=False)
        self.conv2, self.bn2 = build_conv_block(width, width, relu=False)
        self.conv3, self.bn3 = build_conv_block(width, 4 * width, 1, relu=False)
        self.downsample = (
            nn.Identity() if in_channels == 4 * width else build_conv_block(in_channels, 4 * width, 1, relu=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        inner = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).relu_()
        return functional.relu(self.downsample(x) + self.bn3(self.conv3(inner)), inplace=True)


def _build_fuse_layer(widths: tuple[int, ...], source: int, target: int) -> nn.Module:
    if source == target:
        return nn.Identity()
    if source > target:
        return build_conv_block(widths[source], widths[target], 1, relu=False).append(
            nn.Upsample(scale_factor=2 ** (source - target))
        )
    steps = [build_conv_block(widths[source], widths[source], stride=2) for _ in range(target - source - 1)]
    return nn.Sequential(*steps, build_conv_block(widths[source], widths[target], stride=2, relu=False))


class _HighResolutionModule(nn.Module):
    def __init__(self, widths: tuple[int, ...], blocks: int) -> None:
        super().__init__()
        levels = range(len(widths))
        self.branches = nn.ModuleList(nn.Sequential(*(_BasicBlock(width) for _ in range(blocks))) for width in widths)
        self._fuse_rows = [[_build_fuse_layer(widths, source, target) for source in levels] for target in levels]
        self.fuse_layers = nn.ModuleList(map(nn.ModuleList, self._fuse_rows))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        maps = [branch(x) for branch, x in zip(self.branches, maps, strict=True)]
        fuse_inputs = ([layer(x) for layer, x in zip(row, maps, strict=True)] for row in self._fuse_rows)
        return [functional.relu(sum(remaining, first), inplace=True) for first, *remaining in fuse_inputs]


class HRNet(nn.Module):
    """Maps a three-channel image to feature maps at strides 4, 8, 16 and 32."""

    def __init__(self, size: HRNetSize) -> None:
        super().__init__()
        self.size, widths, stem = size, size.widths, 4 * size.stem_width
        self.conv1, self.bn1 = build_conv_block(3, 64, stride=2, relu=False)
        self.conv2, self.bn2 = build_conv_block(64, 64, stride=2, relu=False)
        self.layer1 = nn.Sequential(*(_Bottleneck(stem if k else 64, size.stem_width) for k in range(size.stem_blocks)))
        self.transition1 = nn.ModuleList(
            [build_conv_block(stem, widths[0]), nn.Sequential(build_conv_block(stem, widths[1], stride=2))]
        )
        self.transition2, self.transition3 = (
            nn.ModuleDict({str(k): nn.Sequential(build_conv_block(widths[k - 1], widths[k], stride=2))}) for k in (2, 3)
        )
        self.stage2, self.stage3, self.stage4 = (
            nn.Sequential(*(_HighResolutionModule(widths[:branches], size.blocks) for _ in range(count)))
            for branches, count in enumerate(size.modules, 2)
        )

    def load_imagenet(self, path: Path | None = None) -> None:
        """Load the HRNet-W18 weights from `path`, or download them. Other sizes load the common blocks and channels."""
        weights = load_file(path or hf_hub_download(IMAGENET_CHECKPOINT, "model.safetensors"))
        for name, parameter in self.state_dict().items():
            common = tuple(slice(min(sizes)) for sizes in zip(parameter.shape, weights[name].shape, strict=True))
            parameter[common] = weights[name][common]

    def forward(self, image: Tensor) -> list[Tensor]:
        x = self.layer1(self.bn2(self.conv2(self.bn1(self.conv1(image)).relu_())).relu_())
        maps = self.stage2([transition(x) for transition in self.transition1])
        maps = self.stage3([*maps, self.transition2["2"](maps[-1])])
        features: list[Tensor] = self.stage4([*maps, self.transition3["3"](maps[-1])])
        return features


class HRNetTrunk(nn.Module):
    """An HRNet whose four branches are merged into `width` channels at the finest resolution."""

    def __init__(self, size: HRNetSize, width: int) -> None:
        super().__init__()
        self.backbone = HRNet(size)
        self.lateral = nn.ModuleList(build_conv_block(branch, width, 1, relu=False) for branch in size.widths)
        self.merge = build_conv_block(width, width)

    def extract_features(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the merged feature map and the feature map of the coarsest branch."""
        maps = self.backbone(image)
        merged, *finer = reversed([layer(x) for layer, x in zip(self.lateral, maps, strict=True)])
        for x in finer:
            merged = x + functional.interpolate(merged, scale_factor=2, mode="bilinear")
        return self.merge(merged.relu_()), maps[-1]
