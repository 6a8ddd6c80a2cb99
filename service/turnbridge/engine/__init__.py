"""vLLM: its wire types, the client, and the launcher."""
