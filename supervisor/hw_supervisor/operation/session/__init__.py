"""The calls of a session. They all fall inside its operation's `execute` step, and every other step is the usual one.

session.py      which call is next, and when the session ends. Start here
table.py        a row for each kind of call: what the shell is asked to do for it
jobs.py         the shell's children: the interpreter, the browser, started programs and transfers
answer.py       takes one step's answer from the sandbox, and decides how the call ended
watch.py        polls the caps, and does next to nothing while no process runs
receipt.py      signs a call's answer

step            what the shell does for one call
driver          a job that answers each line with a line: the Python interpreter, or the browser adapter
transfer        a job that reads or writes files, over as many calls as it takes
"""
