"""The built-in image classifier: DALI feeds DDP. To the rest of nodestage it is one more script."""
