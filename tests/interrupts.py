"""Ctrl-C at a chosen place in the package."""

import itertools
import sys
from pathlib import Path

import optim_gpu as og

PACKAGE = str(Path(og.__file__).parent)


def interrupted(work, line):
    """Raise KeyboardInterrupt as the package starts its nth function or loop, where Python looks for signals."""
    events, last = itertools.count(), {}

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        looks = event == "call" or (event == "line" and frame.f_lineno < last.get(frame, 0) and in_loop(frame))
        last[frame] = frame.f_lineno
        if looks and not frame.f_code.co_flags & 0x20 and next(events) == line:  # A generator may only be closing.
            raise KeyboardInterrupt
        return trace

    def in_loop(frame):
        return Path(frame.f_code.co_filename).read_text().splitlines()[frame.f_lineno - 1].lstrip().startswith("for ")

    usual = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(usual)
    return False
