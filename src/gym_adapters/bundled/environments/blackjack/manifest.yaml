name: blackjack
version: 0.1.0
kind: environment
integration_profile: custom-gym-verifier
domain: games
description: Play one hand of blackjack, a text game of chance.
modality: text
licensing: Apache-2.0
authors: [gym-core]
reward: {range: [-1.0, 1.0], higher_is_better: true}
determinism: seeded
resources_server: blackjack
agent_server: simple_agent
datasets:
- name: example
  type: example
  jsonl_fpath: environments/blackjack/data/example.jsonl
model_server: policy_model
state: per_session
