"""The compiler: from a step's graph to a plan, which is tasks in order and a place for every value.

Start at `plan.py`, which runs the rest: `passes.py` on the graph, `lowering.py` to make the tasks
of `tasks.py`, `kernels/` for fused loops, and `memory/` for their order and their arena.
"""
