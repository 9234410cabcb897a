"""`nf.sweep`: many training runs at once, on a Dask cluster. Start with `running.py`."""
