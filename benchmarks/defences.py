"""Defences that lose little or nothing, and so must not stop an attack. Each takes (1, tokens, width)."""

import zlib
from functools import lru_cache

import torch


@lru_cache(maxsize=8)
def _orthogonal(width: int) -> torch.Tensor:
    return torch.linalg.qr(torch.randn(width, width, generator=torch.Generator().manual_seed(0)))[0]


def _order(count: int) -> torch.Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def rotation(x):
    return x @ _orthogonal(x.shape[-1])


def projection(x):
    return rotation(x)[..., : x.shape[-1] // 4]


def token_shuffle(x):
    return x[:, torch.randperm(x.shape[1])]


def fixed_token_shuffle(x):
    return x[:, _order(x.shape[1])]


def int8(x):
    return (127 * x / x.abs().max()).round().to(torch.int8)


def shuffled_rotated_int8(x):
    return int8(rotation(token_shuffle(x)))


def uneven_mixing(x):
    return rotation(rotation(x) * torch.logspace(0, -4, x.shape[-1]))


def large_offset(x):
    return 1e-3 * x.double() + 1e6


def cube(x):
    return x**3


def signs(x):
    return rotation(x) > 0


def noise_channels(x):
    return rotation(torch.cat([x, 100 * x.std() * torch.randn_like(x[..., : x.shape[-1] // 8])], dim=-1))


def rotation_by_cell(x):
    return torch.stack([rotation(row.roll(cell)) for cell, row in enumerate(x[0])])[None]


def mixed_cells(x):
    return rotation(_orthogonal(x.shape[1]) @ x)


def scrambled_vector(x):
    return x.flatten(1)[:, _order(x[0].numel())]


def fourier(x):
    return torch.fft.fft2(x)


def fresh_token_scales(x):
    return x * (3 * torch.randn(1, x.shape[1], 1)).exp()


def fresh_channel_scales(x):
    return x * torch.randn(x.shape[-1]).exp()


def fresh_offset(x):
    return x + 100 * x.std() * torch.randn(x.shape[-1])


def fresh_signs(x):
    return x * torch.randn_like(x).sign()


def fresh_channel_shuffle(x):
    return x[..., torch.randperm(x.shape[-1])]


def overwhelming_noise(x):
    return x + 1e4 * torch.randn_like(x)


def cipher(x):
    """The same image always gives the same message, and any other input an unrelated one."""
    key = torch.Generator().manual_seed(zlib.crc32(x.numpy().tobytes()))
    return x.contiguous().view(torch.int32) ^ torch.randint(
        -(2**31), 2**31, x.shape, generator=key, dtype=torch.int32
    )


LOSE_LITTLE = [
    rotation, projection, token_shuffle, int8, fixed_token_shuffle, shuffled_rotated_int8, uneven_mixing,
    large_offset, cube, signs, noise_channels, rotation_by_cell, mixed_cells, scrambled_vector, fourier,
    fresh_token_scales, fresh_channel_scales, fresh_offset, fresh_signs, fresh_channel_shuffle,
]  # fmt: skip
