"""A graph as a tree of blocks that a picture can open or fold. Start with `outline.py`."""
