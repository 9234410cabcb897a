"""The ops of neural networks: losses, convolution, pooling, attention. Start with `softmax.py`."""
