counter_resources_server:
  resources_servers:
    counter:
      entrypoint: app.py
      domain: agent
      description: Bring a counter to a given value with tools.
