"""The graph: nodes, types, dims and traversal, with no particular op. Start with `graph.py`."""
