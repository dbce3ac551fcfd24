gsm8k_resources_server:
  resources_servers:
    gsm8k:
      entrypoint: app.py
      domain: math
      description: Grade-school word problems from OpenAI's GSM8K, with a calculator tool.
