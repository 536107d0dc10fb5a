"""Random augmentation of image batches and their landmarks, on the training device."""

import math

import torch
from torch import Tensor
from torch.nn import functional

_SHIFT_PIXELS = 3
_STRAIN_SD = 0.025


def _warp_affine(images: Tensor, points: Tensor, to_source: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """Resample each pixel from `to_source @ pixel + shift`, relative to the image centre, and transform `points`.

    A point that moves outside its image becomes NaN.
    """
    rows, columns = images.shape[2:]
    half_size = torch.stack([points.new_full((), columns / 2), points.new_full((), rows / 2)])
    a, b, c, d = to_source.flatten(1).unbind(1)
    from_source = torch.stack([d, -b, -c, a], 1).view(-1, 2, 2) / (a * d - b * c)[:, None, None]
    theta = torch.cat([to_source * half_size / half_size[:, None], (shift / half_size).mT], 2)
    grid = functional.affine_grid(theta, list(images.shape), align_corners=False)
    warped_images = functional.grid_sample(images.float(), grid, "bicubic", "border", align_corners=False)
    points = (from_source[:, None] * (points - half_size - shift)[..., None, :]).sum(3) + half_size
    inside = ((points > 1) & (points < 2 * half_size - 1)).all(2, keepdim=True)
    return warped_images, points.where(inside, torch.nan)


def apply_jitter(images: Tensor, points: Tensor, strength: float = 1.0) -> tuple[Tensor, Tensor]:
    """Randomly scale, shear and shift `images` with their `points`, and vary the gain and noise of each channel.

    `strength` scales the geometric changes. A third of the images are only shifted by an integer number of pixels, so
    that they stay as sharp as real crops.
    """
    batch_size, channels, rows, columns = images.shape

    def sample_normal(*shape: int) -> Tensor:
        return torch.randn(batch_size, *shape, device=images.device)

    with torch.autocast(images.device.type, enabled=False):
        strain = _STRAIN_SD * strength * sample_normal(2, 2).clamp(-2, 2) * (sample_normal(1, 1) > -0.43)
        shift = (_SHIFT_PIXELS * strength / 2 * sample_normal(1, 2).clamp(-2, 2)).round()
        warped_images, points = _warp_affine(images, points, torch.eye(2, device=images.device) + strain, shift)
        gain = 1 + 0.08 * sample_normal(channels, 1, 1)
        noise = 0.07 * sample_normal(channels, 1, 1) * sample_normal(1, rows, columns)
        warped_images = warped_images * gain + noise
        return warped_images.contiguous(memory_format=torch.channels_last), points


def apply_baseline_augmentation(images: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Apply the augmentation of Barbosa et al. 2024 to single-channel `images` and their `points`.

    The noise and blur strengths are not from the paper. Its flip is omitted, because the service mirrors every knee to
    a left knee.
    """
    batch_size, _, rows, columns = images.shape

    def sample_uniform(centre: float, half_range: float, *shape: int) -> Tensor:
        return centre + half_range * (2 * torch.rand(batch_size, *shape, device=images.device) - 1)

    with torch.autocast(images.device.type, enabled=False):
        angle = sample_uniform(0, math.radians(10))
        rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)
        shift = torch.stack([sample_uniform(0, 0.05 * columns, 1), sample_uniform(0, 0.05 * rows, 1)], 2)
        images, points = _warp_affine(images, points, rotation / sample_uniform(1, 0.1, 1, 1), shift)
        taps = (-(((torch.arange(5, device=images.device) - 2) / sample_uniform(0.55, 0.45, 1)) ** 2) / 2).softmax(1)
        kernels = (taps[:, :, None] * taps[:, None])[:, None]
        images = functional.conv2d(images.transpose(0, 1), kernels, padding=2, groups=batch_size).transpose(0, 1)
        images = images * sample_uniform(1, 0.25, 1, 1, 1) + sample_uniform(0, 0.15, 1, 1, 1)
        return images + torch.randn_like(images) * sample_uniform(0.015, 0.015, 1, 1, 1), points
