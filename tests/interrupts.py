"""Ctrl-C at a chosen place in the package."""

import itertools
import signal
import sys
from pathlib import Path

import optim_gpu as og

PACKAGE = str(Path(og.__file__).parent)


def interrupted(work, line):
    """Press Ctrl-C as the package starts its nth function or loop, where Python looks for signals."""
    events, last = itertools.count(), {}

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        looks = event == "call" or (event == "line" and frame.f_lineno < last.get(frame, 0) and in_loop(frame))
        last[frame] = frame.f_lineno
        if looks and not frame.f_code.co_flags & 0x20 and next(events) == line:  # A generator may only be closing.
            signal.raise_signal(signal.SIGINT)
        return trace

    def in_loop(frame):
        return Path(frame.f_code.co_filename).read_text().splitlines()[frame.f_lineno - 1].lstrip().startswith("for ")

    usual, handler = sys.gettrace(), signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(usual)
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    return False
