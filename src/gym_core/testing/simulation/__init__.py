"""The real core on a simulated clock, network and disk. docs/testing.md says what is modelled around it."""
