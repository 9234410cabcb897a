"""Ctrl-C for tests. On Windows, `os.kill` would end the process."""

import signal
import sys
import threading


def press_ctrl_c():
    """From any thread, interrupt the main one, even in a sleep."""
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGINT)
    else:
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
