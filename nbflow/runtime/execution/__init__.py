"""Running a compiled plan on its devices. Start at `program.py`.

A program is a list of pieces: stage the feeds, launch each segment, and finish. The calling thread
goes through that list itself, unless devices should work side by side or are busy. Then the same
list goes to the threads of `executor.py`, in the order that `schedule.py` allows.
"""
