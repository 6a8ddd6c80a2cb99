"""Finds the stored turn that a harness's resent history continues. Read the files in this order:

reader.py      from a request's body to the turn that it asks for
transcript.py  a dialect's items as the messages that a chat template takes
digests.py     when two spellings are the same message
match.py       the walk down the tree, and the reason for a fork
cache.py       the digests of bytes that were sent before
"""
