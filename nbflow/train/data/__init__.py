"""Getting data into steps: `forms.py` checks what users give, `sources.py` makes batches of it."""
