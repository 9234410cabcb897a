"""Pictures of graphs: nodes become an outline, a diagram, then DOT. Start with `drawing.py`."""
