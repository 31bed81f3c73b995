"""Arrow tables and Hugging Face datasets, read in place."""
