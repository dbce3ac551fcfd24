blackjack_resources_server:
  resources_servers:
    blackjack:
      entrypoint: app.py
      domain: games
      description: Play one hand of blackjack, a text game of chance.
