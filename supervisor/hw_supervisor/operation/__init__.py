"""One dispatch, from the moment that it is known to be new until its result is signed. Start at `perform.py`.

Before this folder, `daemon/requests.py` reads the dispatch from the socket, and `scheduling/registry.py` makes sure
that it has no outcome yet and is not running. After it, the same two send the result back.

perform.py      the steps, in order
values.py       the frozen value that each step returns
parts.py        what the steps work with: the mechanisms, and the scheduler
admit.py, plan.py, hold.py, run.py, collect.py, release.py, attest.py
                one step each
launch.py       takes a new sandbox as far as the gate, for `hold` and for the pool
export.py       copies an operation's files into its run's store, for `collect`
result.py       builds the result's fields and signs them, for `attest`
failures.py     turns an exception into an ending
streamed.py     writes JSON that is too large to hold
control.py      the one object that other threads touch: the order to stop, and live output
kinds/          the table of operations, and a module for each

The words used here:

dispatch        one request for an operation, named by its org, run and op ids
run             operations that share files. Its store keeps those files and each dispatch's outcome
slot            the folder on the host that holds one sandbox's input, output and logs
gate            where a sandbox waits, with all its walls up and no user code started, until it is told `go`
claim           a file that says that a dispatch has begun, so that it can never run twice
ending          why an operation is not `ok`: a reason and a message. None means `ok`
refusal         an HTTP problem in place of a result. Nothing has run, and the dispatch may be sent again
"""
