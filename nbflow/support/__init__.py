"""Small tools that know nothing of graphs. Each module stands alone; `trees.py` is used most."""
