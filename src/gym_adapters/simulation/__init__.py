"""The real `Rollouts` and the real ASGI apps, on a simulated clock, network and disk.

A seed stands for a `Plan`: a set-up, a small workload and a list of troubles. A `Schedule` carries the plan out in a
`World`, an event loop in which each simulated process is a `Party`. A `Trainer` drives `Rollouts` as a user would.
`seams.py` puts the simulated `Disk` and `Network` under the product, and `workload.py` has the model and the
environment. All of them report to the `Observer`, which checks the promises of docs/promises.md as things happen.
"""
