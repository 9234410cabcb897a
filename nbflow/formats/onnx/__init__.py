"""ONNX import and export, which need the `onnx` library. Each starts at its `model.py`."""
