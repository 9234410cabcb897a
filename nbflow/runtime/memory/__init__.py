"""What is in the memory of each device. The policy, and any new one, is in `eviction.py`.

Every byte is charged to a device (`devices.py`). Variables and data from `put` are live: they stay
until the user moves or drops them (`variables.py`, `migration.py`). Programs are cached: when room
is needed, the least recently used are unloaded. If that is not enough, `shortage.py` says why.
On a shared machine, `ledger.py` counts a user's other processes, and `idle.py` releases memory.
"""
