"""What a rollout is made of, with no I/O: turn records, their tree, its branches, and samples."""
