"""The flows' Prefect tasks. Each per-node task sends one step to an agent and follows it."""
