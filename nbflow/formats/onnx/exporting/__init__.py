"""ONNX export: a graph is rewritten into ONNX ops, then written out. Start at `model.py`."""
