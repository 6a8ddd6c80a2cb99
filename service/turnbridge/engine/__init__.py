"""Everything that is particular to vLLM. It calls nothing in the packages that use it."""
