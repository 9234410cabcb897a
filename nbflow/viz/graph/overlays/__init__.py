"""What is drawn onto a diagram: values, costs, devices, NaNs. Start with `annotations.py`."""
