"""The `nbflow` command. Start at `command.py`; each subcommand has a file of its own."""
