"""OpenAI's Chat Completions and Responses, and Anthropic's Messages: translating their requests and replies."""
