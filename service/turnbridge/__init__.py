"""Token-exact multi-turn, multimodal rollouts for reinforcement learning on vLLM."""
