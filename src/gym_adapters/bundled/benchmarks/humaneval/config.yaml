config_paths:
- resources_servers/humaneval/configs/humaneval.yaml

humaneval_agent:
  responses_api_agents:
    simple_agent:
      entrypoint: app.py
      resources_server: {type: resources_servers, name: humaneval_resources_server}
      model_server: {type: responses_api_models, name: policy_model}
      datasets:
      - name: humaneval
        type: benchmark
        jsonl_fpath: benchmarks/humaneval/data/test.jsonl
        prepare_script: benchmarks/humaneval/prepare.py

humaneval_environment_server:
  environment_servers:
    legacy_agent:
      entrypoint: app.py
      agent_server: {type: responses_api_agents, name: humaneval_agent}
