name: guess_number
version: 0.1.0
kind: environment
integration_profile: custom-gym-verifier
domain: games
description: Find a secret number from hints, in a text game.
modality: text
licensing: Apache-2.0
authors: [gym-core]
reward: {range: [0.0, 1.0], higher_is_better: true}
determinism: seeded
resources_server: guess_number
agent_server: simple_agent
datasets:
- name: example
  type: example
  jsonl_fpath: environments/guess_number/data/example.jsonl
model_server: policy_model
state: per_session
