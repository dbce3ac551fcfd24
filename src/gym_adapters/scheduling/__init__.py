"""`Rollouts`: it queues groups, starts their rollouts here or on workers, and hands over the outcomes."""
