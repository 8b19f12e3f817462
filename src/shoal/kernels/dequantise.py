"""Device functions that turn tiles (see `tiles.py`) into tensor-core operands in registers.

OR-ing an integer q into the mantissa of float16 1024.0 (0x6400) gives 1024 + q. One FMA on a pair
takes the offset away exactly, and a second applies the scale. Words have the axes
[chunk and tile, g, t, s, j, p]; "top" is row g of a tile and "bottom" is row g + 8.
"""

import triton
import triton.language as tl

from shoal.checkpoint.tensors import Encoding
from shoal.kernels.primitives import and_or, fma2, halves, spread, word

Q4_0, Q8_0 = tl.constexpr(Encoding.Q4_0.number), tl.constexpr(Encoding.Q8_0.number)
Q5_K, Q6_K = tl.constexpr(Encoding.Q5_K.number), tl.constexpr(Encoding.Q6_K.number)
INT4_G32 = tl.constexpr(Encoding.INT4_G32.number)
INT8_G32 = tl.constexpr(Encoding.INT8_G32.number)
INT4_G128 = tl.constexpr(Encoding.INT4_G128.number)
INT8_G128 = tl.constexpr(Encoding.INT8_G128.number)

MAGIC = tl.constexpr(0x64006400)  # (1024, 1024)
ONE = tl.constexpr(0x3C003C00)
SIXTEENTH = tl.constexpr(0x2C002C00)
ZERO = tl.constexpr(0x80008000)


@triton.jit
def _load(pointers: tl.tensor) -> tl.tensor:
    return tl.load(pointers).to(tl.uint32, bitcast=True)


@triton.jit
def _fragments(tile: tl.tensor, c: tl.tensor) -> tl.tensor:
    return _load(tile + 128 * c + tl.arange(0, 128)[None, :]).reshape(c.shape[0], 8, 4, 2, 2)


@triton.jit
def _k_scales(
    first_tile: tl.tensor, tile: tl.tensor, c: tl.tensor, stride: tl.tensor, TILES: tl.constexpr
) -> tl.tensor:
    """Q4_K's and Q5_K's pairs (scale, -min) for the top and bottom rows, [chunk and tile, g, s]."""
    if c.shape[0] == 4 * TILES:  # whole tiles: three contiguous loads beat four strided ones
        tiles = first_tile + tl.arange(0, TILES)[:, None] * stride
        x = _load(tiles + 512 + tl.arange(0, 32)[None, :]).reshape(TILES, 8, 4)
        y = _load(tiles + 544 + tl.arange(0, 16)[None, :])
        y = tl.join(y, y >> 16).reshape(TILES, 8, 4)
        d = _load(tiles + 560 + tl.arange(0, 16)[None, :]).reshape(1, TILES, 8, 2)
        x = x.permute(2, 0, 1).reshape(4 * TILES, 8)
        y = y.permute(2, 0, 1).reshape(4 * TILES, 8)
        top_d, bottom_d = tl.split(d.broadcast_to(4, TILES, 8, 2).reshape(4 * TILES, 8, 2))
    else:
        g = tl.arange(0, 8)[None, :]
        x = _load(tile + 512 + 4 * g + c)
        y = _load(tile + 544 + 2 * g + c // 2) >> (c % 2 * 16).to(tl.uint32)
        top_d, bottom_d = _load(tile + 560 + 2 * g), _load(tile + 561 + 2 * g)
    y = y & 0xFF | (y & 0xFF00) << 8
    split_field = and_or(x >> 12, 0x000F000F, and_or(y >> 2, 0x00300030, word(MAGIC)))
    top = tl.join(and_or(x, 0x003F003F, word(MAGIC)), split_field)
    bottom = and_or(tl.join(x >> 6, y), 0x003F003F, word(MAGIC))
    signs, bias = word(0xBC003C00), word(0x6400E400)  # (1024 + a, 1024 + b) -> (a, -b)
    return (
        fma2(fma2(top, signs, bias), top_d[:, :, None], word(ZERO)),
        fma2(fma2(bottom, signs, bias), bottom_d[:, :, None], word(ZERO)),
    )


@triton.jit
def _q4_k_or_q5_k(
    first_tile: tl.tensor, tile: tl.tensor, c: tl.tensor, stride: tl.tensor,
    TILES: tl.constexpr, FIFTH_BIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    q = _fragments(tile, c)
    top, bottom = _k_scales(first_tile, tile, c, stride, TILES)
    top_scale, top_min = spread(top[:, :, None, :, None])
    bottom_scale, bottom_min = spread(bottom[:, :, None, :, None])
    top, bottom = word(MAGIC), word(MAGIC)
    if FIFTH_BIT:
        high = _load(tile + 576 + 32 * c + tl.arange(0, 32)[None, :]).reshape(c.shape[0], 8, 4)
        high = tl.join(high, high >> 8)
        high = tl.join(high, high >> 4)
        top = and_or(tl.join(high << 4, high << 2), 0x00100010, top)
        bottom = and_or(tl.join(high << 7, high << 5), 0x01000100, bottom)
    q = tl.join(q, q >> 8)
    top = fma2(and_or(q, 0x000F000F, top), word(ONE), word(0xE400E400))  # - 1024
    bottom = fma2(and_or(q, 0x00F000F0, bottom), word(SIXTEENTH), word(0xD400D400))  # - 64
    return (
        fma2(top, top_scale.expand_dims(5), top_min.expand_dims(5)),
        fma2(bottom, bottom_scale.expand_dims(5), bottom_min.expand_dims(5)),
    )


@triton.jit
def _q6_k(tile: tl.tensor, c: tl.tensor) -> tl.tensor:
    q = _fragments(tile, c)
    scales = _load(tile + 768 + 16 * c + tl.arange(0, 16)[None, :]).reshape(c.shape[0], 8, 2)
    scales = and_or(tl.join(scales, scales >> 8), 0x00FF00FF, word(MAGIC))
    d = _load(tile + 832 + tl.arange(0, 8)[None, :])[:, :, None, None]
    scales = fma2(fma2(scales, word(ONE), word(0xE480E480)), d, word(ZERO))  # - (1024 + 128)
    top_scale, bottom_scale = spread(scales[:, :, None, :, :, None])

    high = _load(tile + 512 + 64 * c + tl.arange(0, 64)[None, :]).reshape(c.shape[0], 8, 4, 2)
    high = tl.join(tl.join(high << 4, high >> 4), tl.join(high << 2, high >> 6))
    q = tl.join(q, q >> 8)
    top = and_or(q, 0x000F000F, and_or(high, 0x00300030, word(MAGIC)))
    bottom = and_or(q, 0x00F000F0, and_or(high, 0x03000300, word(MAGIC)))
    top = fma2(top, word(ONE), word(0xE420E420))  # - (1024 + 32)
    bottom = fma2(bottom, word(SIXTEENTH), word(0xD600D600))  # - (64 + 32)
    return fma2(top, top_scale, word(ZERO)), fma2(bottom, bottom_scale, word(ZERO))


@triton.jit
def _scaled(
    top: tl.tensor, bottom: tl.tensor, scales: tl.tensor, c: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    if GROUP == 32:
        d = _load(scales + 16 * c + tl.arange(0, 16)[None, :]).reshape(c.shape[0], 8, 2)
    else:
        d = _load(scales + 8 * (c // 2) + tl.arange(0, 8)[None, :])[:, :, None]
    top_d, bottom_d = spread(d[:, :, None, :, None])
    return (
        fma2(top, top_d.expand_dims(5), word(ZERO)),
        fma2(bottom, bottom_d.expand_dims(5), word(ZERO)),
    )


@triton.jit
def _four_bits(tile: tl.tensor, c: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    q = _fragments(tile, c)
    q = tl.join(q, q >> 8)
    top = fma2(and_or(q, 0x000F000F, word(MAGIC)), word(ONE), word(0xE408E408))  # - (1024 + 8)
    bottom = and_or(q, 0x00F000F0, word(MAGIC))
    bottom = fma2(bottom, word(SIXTEENTH), word(0xD480D480))  # - (64 + 8)
    return _scaled(top, bottom, tile + 512, c, GROUP)


@triton.jit
def _eight_bits(tile: tl.tensor, c: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    q = tl.join(_fragments(tile, c), _fragments(tile + 512, c))
    offset = word(0xE480E480)  # - (1024 + 128)
    top = fma2(and_or(q, 0x00FF00FF, word(MAGIC)), word(ONE), offset)
    bottom = fma2(and_or(q >> 8, 0x00FF00FF, word(MAGIC)), word(ONE), offset)
    return _scaled(top, bottom, tile + 1024, c, GROUP)


@triton.jit
def load_weights(
    bands: tl.tensor, first_band: tl.tensor, chunk: tl.tensor, columns: tl.tensor,
    ENCODING: tl.constexpr, WORDS: tl.constexpr, TILES: tl.constexpr, CHUNKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Weights [16 * TILES, 64 * CHUNKS] from column 64 * chunk on; float16 if quantised."""
    if WORDS == 0:
        row, column = tl.arange(0, 16 * TILES)[:, None], 64 * chunk + tl.arange(0, 64 * CHUNKS)
        first = bands + first_band.to(tl.int64) * 16 * columns
        weights = tl.load(first + row * columns + column[None, :], column[None, :] < columns, 0.0)
    else:
        stride = tl.cdiv(columns, 256) * WORDS
        first = bands + first_band.to(tl.int64) * stride + chunk // 4 * WORDS
        i = tl.arange(0, CHUNKS * TILES)[:, None]  # tile varies fastest: a warp keeps its own rows
        tile, c = first + i % TILES * stride, (0 if CHUNKS == 4 else chunk % 4) + i // TILES
        if ENCODING == Q6_K:
            top, bottom = _q6_k(tile, c)
        elif ENCODING == Q4_0 or ENCODING == INT4_G32:  # noqa: SIM109 (Triton has no `in`)
            top, bottom = _four_bits(tile, c, 32)
        elif ENCODING == Q8_0 or ENCODING == INT8_G32:  # noqa: SIM109
            top, bottom = _eight_bits(tile, c, 32)
        elif ENCODING == INT4_G128:
            top, bottom = _four_bits(tile, c, 128)
        elif ENCODING == INT8_G128:
            top, bottom = _eight_bits(tile, c, 128)
        else:
            top, bottom = _q4_k_or_q5_k(first, tile, c, stride, TILES, ENCODING == Q5_K)
        w = tl.join(halves(top), halves(bottom)).reshape(CHUNKS, TILES, 8, 4, 4, 2, 2, 2)
        # c tile g t sj p e half -> (tile half g) (c sj t p e): this only renames registers.
        weights = w.permute(1, 7, 2, 0, 4, 3, 5, 6).reshape(16 * TILES, 64 * CHUNKS)
    return weights
