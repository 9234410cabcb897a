"""Files that nbflow reads and writes: checkpoints (start at `checkpoint.py`), and `onnx/`."""
