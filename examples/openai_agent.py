"""An agent that knows only the OpenAI SDK leaves a token-exact sample behind. Needs a running service."""

from openai import OpenAI

from turnbridge.client import Client

rollout = Client().create()
llm, history = OpenAI(base_url=rollout.base_url, api_key=rollout.api_key), []  # the agent's one change
for question in ("Name a fruit.", "What colour is it?"):
    history.append({"role": "user", "content": question})
    history.append(llm.chat.completions.create(model="policy", messages=history, max_tokens=16).choices[0].message)
rollout.finish(reward=1.0)
(sample,) = rollout.samples()
print(f"{rollout.id}: {len(sample.turns)} turns, {len(sample.token_ids)} tokens, {sample.mask.sum()} to train on")
