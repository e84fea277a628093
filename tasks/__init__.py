"""The flows' Prefect tasks. They add names, retries and logs to the steps that agents do."""
