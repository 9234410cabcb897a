"""Large 3x3 convolutions with a quarter of the multiplications, by Winograd's F(4x4, 3x3).

Each 6x6 patch of the images and each filter is evaluated at 36 points. There the convolution is
36 plain matrix products, and a last product turns their results into 4x4 outputs (Lavin and Gray,
2016). Results are good to about 3e-6 of their scale. As in cuDNN, a NaN or an infinity spoils the
whole of each 4x4 tile whose patch it is in.

The letters are n for the batch, x and y for a tile, u and v for a place in it, k for the points,
and c and o for the input and output channels.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbflow import ops
from nbflow.ir import origin
from nbflow.ir.graph import Node, Value
from nbflow.ir.types import FLOAT32
from nbflow.ops.algebra.products import contract
from nbflow.ops.core.tensor import Tensor
from nbflow.ops.neural.convolution import conv_filters_op, conv_op, conv_transpose_op
from nbflow.ops.neural.windows import Slide, bordered, windows

_TILE, _PATCH = 4, 6

_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
"""With infinity as the sixth. These round less than whole numbers do."""

_CHANNELS, _TILES = 64, 32
"""With fewer, the transforms of the images or of the filters take longer than is saved."""

_FROM = 2 * 10**8
"""Multiply-adds."""


def by_winograd(node: Node) -> Sequence[Value] | None:
    """The result of a convolution or of one of its gradients, if it is of the kind that gains."""
    if node.op not in (conv_op, conv_transpose_op, conv_filters_op):
        return None
    inputs: Any = node.inputs
    (a, b), (result,), along = inputs, node.outputs, node.attrs["along"]
    if (
        result.dtype != FLOAT32
        or node.attrs["groups"] > 1
        or [s[:3] for s in along] != [(3, 1, 1)] * 2
    ):
        return None
    images = result if node.op is conv_transpose_op else a
    filters = result if node.op is conv_filters_op else b
    borders: Any = list(map(Slide.border, along, images.sizes[2:]))
    positions = images.sizes[0] * math.prod(images.sizes[2:])
    large = positions * math.prod(filters.sizes) >= _FROM and positions >= _TILES * _TILE**2
    if not large or min(filters.sizes[:2]) < _CHANNELS or max(map(max, borders)) > 2:
        return None
    if node.op is conv_filters_op:
        tiles = contract("noxuyv,kuv->knxyo", _tiled(b), _evaluations(_TILE))
        spectrum = contract("knxyc,knxyo->koc", _spectra(a, borders), tiles)
        return [contract("koc,kuv->ocuv", spectrum, _evaluations(3))]
    if node.op is conv_transpose_op:
        b, borders = ops.flip(ops.swapaxes(b, 0, 1), (2, 3)), [(2 - p, 2 - q) for p, q in borders]
    spectrum = contract("kuv,ocuv->kco", _evaluations(3), b)
    products = contract("knxyc,kco->knxyo", _spectra(a, borders), spectrum)
    y = contract("knxyo,kuv->nxuyvo", products, _evaluations(_TILE))
    n, x, u, _, _, channels = y.sizes
    whole = ops.moveaxis(y.reshape((n, x * u, -1, channels)), -1, 1)
    return [whole[:, :, : result.shape[2], : result.shape[3]]]


def _spectra(x: Tensor, borders: Sequence[tuple[int, int]]) -> Tensor:
    """The transform of each patch. The last ones reach into more zeros than the padding has."""
    spare = (
        -(size + sum(sides) - 2) % _TILE for size, sides in zip(x.sizes[2:], borders, strict=True)
    )
    along = [Slide(_PATCH, _TILE, 1, (p, q + n)) for (p, q), n in zip(borders, spare, strict=True)]
    return contract("ncxyuv,kuv->knxyc", windows(bordered(x, along), along), _interpolation())


def _tiled(y: Tensor) -> Tensor:
    y = bordered(y, [Slide(_TILE, padding=(0, -size % _TILE)) for size in y.sizes[2:]])
    n, channels, height, width = y.sizes
    return y.reshape((n, channels, height // _TILE, _TILE, width // _TILE, _TILE))


def _powers(count: int) -> Any:
    """(6, count): how a polynomial with `count` coefficients is evaluated at the points."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


def _on_both_axes(matrix: Any) -> Tensor:
    """One constant serves every graph, so that a gradient shares the transform of the images."""
    with origin.inheriting(origin.Origin(line=1)):
        return ops.constant(
            np.kron(matrix, matrix).reshape(_PATCH**2, *matrix.shape[1:] * 2), FLOAT32
        )


@functools.cache
def _evaluations(count: int) -> Tensor:
    return _on_both_axes(_powers(count))


@functools.cache
def _interpolation() -> Tensor:
    return _on_both_axes(np.linalg.inv(_powers(_PATCH)).T)
