name: counter
version: 0.1.0
kind: environment
integration_profile: custom-gym-verifier
domain: agent
description: Bring a counter to a given value with tools.
modality: text
licensing: Apache-2.0
authors: [gym-core]
reward: {range: [0.0, 1.0], higher_is_better: true}
determinism: seeded
resources_server: counter
agent_server: simple_agent
datasets:
- name: example
  type: example
  jsonl_fpath: environments/counter/data/example.jsonl
model_server: policy_model
state: per_session
