"""Other libraries' environments, each as a `Resources` class that is recovered by playing it again from its seed."""
