name: humaneval
version: 1.0.0
kind: benchmark
integration_profile: custom-gym-verifier
domain: coding
description: Python functions from OpenAI's HumanEval, written in a sandbox and graded by hidden tests.
modality: text
licensing: Apache-2.0 AND MIT
authors: [gym-core]
reward: {range: [0.0, 1.0], higher_is_better: true}
determinism: seeded
resources_server: humaneval
agent_server: simple_agent
datasets:
- name: humaneval
  type: benchmark
  jsonl_fpath: benchmarks/humaneval/data/test.jsonl
  prepare_script: benchmarks/humaneval/prepare.py
model_server: policy_model
state: per_session
canonical_split: test
standard_prompt_config: benchmarks/humaneval/prompt.yaml
