"""ONNX import. Start at `model.py`; `converters/` has a table for each family of ONNX ops."""
