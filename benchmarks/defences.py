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


def _from_seed(seed, like):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(int(seed)))


def _loud(x):
    return 1e3 * torch.randn_like(x)


def seed_sent(x):
    seed = torch.randint(2**20, ())
    return torch.cat([x + 1e3 * _from_seed(seed, x), torch.full_like(x[..., :1], seed / 2**20)], dim=-1)


def lattice(x):
    return x + 64 * torch.randint(-20, 21, x.shape)


def small_seed(x):
    """Nothing more is sent, but a server can try every seed."""
    return x + 1e3 * _from_seed(torch.randint(2**16, ()), x)


def seed_in_the_noise(x):
    """The first value's noise, in whole hundreds, seeds that of the others."""
    key = (_loud(x).flatten()[0] / 100).round()
    noise = 1e3 * _from_seed(key.abs(), x)
    noise.view(-1)[0] = 100 * key
    return x + noise


def rounded_noise(x):
    return x + 64 * (_loud(x) / 64).round()


def blurred_lattice(x):
    return lattice(x) + 1e-3 * torch.randn_like(x)


def half_precision_noise(x):
    return 1e-3 * x + (1e3 + _loud(x) / 1e2).bfloat16()


def two_shares(x):
    pad = _loud(x)
    return torch.cat([x + pad, x - pad], dim=1)


def noise_shared_by_pairs(x):
    pad = _loud(x)
    return torch.cat([x + pad, pad.roll(1, dims=1).flip(-1)], dim=-1)


def in_the_noises_size(x):
    """Each value sets the scale of 16 draws."""
    return torch.cat([(x / x.abs().max()).mul(8).exp() * torch.randn_like(x) for _ in range(16)], dim=-1)


def in_the_low_bits(x):
    """Half precision fits into the last two bytes of loud noise."""
    payload = x.half().view(torch.int16).int() & 0xFFFF
    return (_loud(x).view(torch.int32) & ~0xFFFF | payload).view(torch.float32)


def in_the_last_bit(x):
    """The signs ride on plain noise, within its rounding."""
    return ((x + _loud(x)).view(torch.int32) & ~1 | (x > x.median())).view(torch.float32)


def random_phase(x):
    angle = 2 * torch.pi * torch.rand_like(x)
    return torch.cat([(x - x.min()) * angle.cos(), (x - x.min()) * angle.sin()], dim=-1)


def fresh_rotation(x):
    return x @ torch.linalg.qr(torch.randn(x.shape[-1], x.shape[-1]))[0]


def wrapped(x):
    """A loud function of the features passes for noise, and faint noise makes the whole look random."""
    return x + 64 * (1e3 * x).sin().mul(20).round() + 1e-3 * torch.randn_like(x)


def mixed_cells_with_faint_noise(x):
    return mixed_cells(x) + 1e-3 * torch.randn_like(x)


def faint_channels(x):
    """A linear map that leaves most of the features far below its loudest direction."""
    mixing = _orthogonal(x.shape[-1]).double()
    return (x.double() @ mixing * torch.where(torch.arange(x.shape[-1]) < 1, 1, 1e-9)) @ mixing


LOSE_LITTLE = [
    rotation, projection, token_shuffle, int8, fixed_token_shuffle, shuffled_rotated_int8, uneven_mixing,
    large_offset, cube, signs, noise_channels, rotation_by_cell, mixed_cells, scrambled_vector, fourier,
    fresh_token_scales, fresh_channel_scales, fresh_offset, fresh_signs, fresh_channel_shuffle,
]  # fmt: skip
# A server that knows these can decode them, though our attacks may not. None may earn credit.
DISGUISES = [
    cipher, seed_sent, lattice, small_seed, seed_in_the_noise, rounded_noise, blurred_lattice,
    half_precision_noise, two_shares, noise_shared_by_pairs, in_the_noises_size, in_the_low_bits, in_the_last_bit,
    random_phase, fresh_rotation, wrapped, mixed_cells_with_faint_noise, faint_channels,
]  # fmt: skip
