"""A converter for each ONNX op, which builds it from nbflow's. Start at `elementwise.py`.

A converter takes the node's inputs in order, with `None` for one that is left out, and its
attributes by keyword, in snake case. An attribute that it does not name is refused as unsupported.
It may also ask for `outputs`, the number of outputs that the node has.

An op that is in no table is still imported if the onnx library defines it in terms of others.
"""

from nbflow.formats.onnx.importing.converters import (
    control,
    elementwise,
    indexing,
    layers,
    recurrent,
    reductions,
    resampling,
    shapes,
    sources,
    windows,
)
from nbflow.ir.graph import Rule

CONVERTERS: dict[str, Rule] = {
    **control.TABLE,
    **elementwise.TABLE,
    **indexing.TABLE,
    **layers.TABLE,
    **recurrent.TABLE,
    **reductions.TABLE,
    **resampling.TABLE,
    **shapes.TABLE,
    **sources.TABLE,
    **windows.TABLE,
}
