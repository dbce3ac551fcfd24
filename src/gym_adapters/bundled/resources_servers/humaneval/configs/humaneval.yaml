humaneval_resources_server:
  resources_servers:
    humaneval:
      entrypoint: app.py
      domain: coding
      description: Python functions from OpenAI's HumanEval, written in a sandbox and graded by hidden tests.
