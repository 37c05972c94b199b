"""One dispatch, from the bytes that came on the socket to the signed result. Start at `perform.py`.

Outside this folder, `daemon/` only moves those bytes: it lets in the worker's uid alone, hands each dispatch to
`receive`, and writes the result's pieces back. Between `receive` and `perform`, `scheduling/registry.py` looks the
ids up. A dispatch that is running or has an outcome gets that answer, and only a new one reaches `perform`.

perform.py      the steps, in order
values.py       the frozen value that each step returns
parts.py        what the steps work with: the mechanisms, and the scheduler
receive.py      parses and hashes the dispatch
admit.py, plan.py, hold.py, execute.py, collect.py, release.py, attest.py
                one step each
launch.py       takes a new sandbox as far as the gate, for `hold` and for the pool
export.py       copies an operation's files into its run's store, for `collect`
visit.py        scans and limits the run's lasting folder, for `hold`, `execute` and `collect`
caps.py         looks whether a cap has been passed, for `execute` and `collect`
advice.py       adds what to do about it to a failure's message, for `collect`
evidence.py     the fields that say how a sandbox was confined, for `result.py`
result.py       builds the result's fields and signs them, for `attest`
streamed.py     writes JSON that is too large to hold
failures.py     turns an exception into an ending
control.py      the one object that other threads touch: the order to stop, and live output
kinds/          the table of operations, and a module for each
session/        the calls of a session, which `execute` serves in place of watching one program

The words used here:

dispatch        one request for an operation, named by its org, run and op ids
run             operations that share files. Its store keeps those files and each dispatch's outcome
catalog         the operator's manifest, with its runtimes prepared
terms           what the manifest grants one dispatch: a runtime, an allowlist, limits and a network
clearance       the recent finding that this host is fit to serve, and in production that it is cosigned
claim           a file that says that a dispatch has begun, so that it is not run again
slot            the folder on the host that holds one sandbox's input, output and logs
lasting folder  the working folder of a persistent run. It takes the place of the store's files, input and output
view            a tree of hard links to a large run's files, which is lent to a slot as its input
reserve         a little disk space that is kept back, so that a run can be closed on a full disk
launcher        the native parent of one sandbox. It drops privilege, keeps the deadline and reaps every process
walls           the namespaces, the read-only root, seccomp, Landlock, and a uid with no capability
gate            where a sandbox waits, with its walls up and no user code started, until it is told `go`
shell           the capability-shell, pid 1 of the sandbox. It starts the program, and reports how that ended
ending          why an operation is not `ok`: a reason and a message. None means `ok`. It can be raised
denial          an ending whose status is `denied`. No user code ran, and the result is signed like any other
refusal         an HTTP problem in place of a result. Nothing has run, and the dispatch may be sent again
"""
