"""The core, with no I/O: plan a turn, check the reply, match a history, flatten a branch."""
