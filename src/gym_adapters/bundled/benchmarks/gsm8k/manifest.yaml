name: gsm8k
version: 1.0.0
kind: benchmark
integration_profile: custom-gym-verifier
domain: math
description: Grade-school word problems from OpenAI's GSM8K, with a calculator tool.
modality: text
licensing: Apache-2.0 AND MIT
authors: [gym-core]
reward: {range: [0.0, 1.0], higher_is_better: true}
determinism: seeded
resources_server: gsm8k
agent_server: simple_agent
datasets:
- name: gsm8k
  type: benchmark
  jsonl_fpath: benchmarks/gsm8k/data/test.jsonl
  prepare_script: benchmarks/gsm8k/prepare.py
model_server: policy_model
state: none
canonical_split: test
standard_prompt_config: benchmarks/gsm8k/prompt.yaml
