config_paths:
- resources_servers/guess_number/configs/guess_number.yaml

guess_number_agent:
  responses_api_agents:
    simple_agent:
      entrypoint: app.py
      resources_server: {type: resources_servers, name: guess_number_resources_server}
      model_server: {type: responses_api_models, name: policy_model}
      datasets:
      - name: example
        type: example
        jsonl_fpath: environments/guess_number/data/example.jsonl

guess_number_environment_server:
  environment_servers:
    legacy_agent:
      entrypoint: app.py
      agent_server: {type: responses_api_agents, name: guess_number_agent}
