"""Several clients: joining a job, and the messages between them."""
