"""Pictures (`graph/`, `backprop/`), plots (`plots/`) and timelines. They change no state."""
