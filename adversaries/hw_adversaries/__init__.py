"""Hostile programs. Each makes one attempt and reports what the kernel answered; none knows the right answer.

`PROGRAM ATTEMPT ARG...` prints one line, such as `{"answer":"EPERM","value":0,"data":""}`. Every
attempt stops by itself, by count, bytes and time, and none has a default target.
"""

from pathlib import Path

PROGRAM = Path(__file__).parent / "bin" / "adversary"
