- name: turnbridge
  _target_: turnbridge.trainers.verl.TurnbridgeAgentLoop
  episode: colours.episode
  options: {sampling: {max_tokens: 8}}
  reward_at_limit: 0
