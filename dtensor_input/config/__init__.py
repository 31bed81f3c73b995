"""The description of a job and its topology."""
