"""`Trainer` and its one loop. Read `trainer.py`, then `loop.py`.

A fit takes batches from `data/`, runs the steps of `stepping/`, reports to `monitoring/`, and is
paused or stopped through `control/`. The ready-made callbacks are in `callbacks/`.
"""
