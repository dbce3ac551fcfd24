guess_number_resources_server:
  resources_servers:
    guess_number:
      entrypoint: app.py
      domain: games
      description: Find a secret number from hints, in a text game.
