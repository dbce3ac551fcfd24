config_paths:
- resources_servers/gsm8k/configs/gsm8k.yaml

gsm8k_agent:
  responses_api_agents:
    simple_agent:
      entrypoint: app.py
      resources_server: {type: resources_servers, name: gsm8k_resources_server}
      model_server: {type: responses_api_models, name: policy_model}
      datasets:
      - name: gsm8k
        type: benchmark
        jsonl_fpath: benchmarks/gsm8k/data/test.jsonl
        prepare_script: benchmarks/gsm8k/prepare.py

gsm8k_environment_server:
  environment_servers:
    legacy_agent:
      entrypoint: app.py
      agent_server: {type: responses_api_agents, name: gsm8k_agent}
