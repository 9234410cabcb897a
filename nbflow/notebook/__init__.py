"""Everything that needs IPython: magics, widgets and live displays. Start with `extension.py`."""
