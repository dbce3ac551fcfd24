"""What a component declares about checkpoints."""
