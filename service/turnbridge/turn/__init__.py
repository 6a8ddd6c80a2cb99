"""One turn, from the request to the stored record. Read the files in this order:

run.py         the steps of a turn, from top to bottom
plan.py        what was requested, and what the engine will be asked for
completion.py  one reply, stitched from as many engine calls as weight updates cut it into
checks.py      what must be true of each engine call's prompt and tokens
inflight.py    who is waiting for which turn: retries, replays and callers that leave
prefill.py     requests that continue an assistant message
rebuild.py     the options that start a new branch with the history rendered again
"""
