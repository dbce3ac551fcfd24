"""`gym eval`: collecting rollouts into files, replaying them, and probing a run's parts."""
