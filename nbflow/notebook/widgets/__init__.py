"""The ipywidgets of `nf.explore`, `nf.backprop` and the device panel. Start with `controls.py`."""
