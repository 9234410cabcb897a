"""Each tile of a product, with factors that lie either way and are loaded singly or in packs."""

import itertools

import numpy as np
import pytest

import nbflow as nf
from nbflow.backends.cuda.codegen import routines, tiling
from tests.backends.cuda.test_generated_code import compiles, grids_of, planned
from tests.backends.test_kernels import numbers

TILES = [
    pytest.param(tile, dtype, id=f"{tile.rows}x{tile.columns}x{tile.depth}-{dtype}")
    for dtype in ("float32", "float64")
    for tile in dict.fromkeys(
        tile for k in (8, 256) for tile in tiling._candidates(np.dtype(dtype).itemsize, k)
    )
]


@pytest.fixture
def products(monkeypatch, tile, dtype):
    """Feeds and `relu(a @ b) + c`, with that tile, and with the results that NumPy gives."""
    monkeypatch.setattr("nbflow.backends.cuda.codegen.products.choose_tile", lambda *_: tile)
    monkeypatch.setattr(routines, "_kept", {})
    feeds, results = {}, {}

    def fed(array, transposed=False):
        stored = array.T.copy() if transposed else array
        feeds[x := nf.placeholder(stored.shape, dtype)] = stored
        return x.T if transposed else x

    for (m, k, n), turned in itertools.product([(132, 196, 140), (131, 197, 139)], [False, True]):
        a, b, c = (numbers(*shape, dtype=dtype) for shape in [(m, k), (k, n), (m, n)])
        results[nf.relu(fed(a, turned) @ fed(b, turned)) + fed(c)] = np.maximum(a @ b, 0) + c
    return feeds, results


@pytest.mark.gpu
@pytest.mark.parametrize(("tile", "dtype"), TILES)
def test_ragged_products_are_exact(products):
    feeds, results = products
    with nf.Session("gpu") as session:
        for found, right in zip(session.run(list(results), feeds), results.values(), strict=True):
            np.testing.assert_array_equal(found, right)


@pytest.mark.parametrize(("tile", "dtype"), TILES[:: len(TILES) // 4])
def test_results_move_in_packs_where_their_rows_allow_it(products, tile):
    grids = grids_of(*planned(*products))
    sources = [routine.source for grid in grids for routine in grid.routines]
    in_packs = sum("totals<4>" in source for source in sources)
    assert in_packs == (2 if tile.rows * tile.columns >= 1024 else 0)
    assert compiles(grids, 90)
