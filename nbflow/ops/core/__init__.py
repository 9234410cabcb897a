"""What ops are made with: `Tensor`, the op record, promotion. Start with `tensor.py`."""
