"""Runs Python code as a notebook runs its cells, on the standard library alone.

It reads one request a line on descriptor 3, and answers each with one line, which begins with 0 for a success:

    {"code": "...", "resultsMaxBytes": 1000000}
    0{"results": [{"text/plain": "42"}], "resultsOmitted": 0, "error": null}

What the code prints goes to descriptors 1 and 2, and is flushed before the answer. SIGINT interrupts a cell. The code
shares this process, so it can write any answer that it likes, and no answer is evidence.
"""
