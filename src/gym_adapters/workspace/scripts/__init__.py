"""For another Python, where gym-core may not be installed. They import nothing of ours."""
