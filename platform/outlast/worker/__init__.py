"""What runs on each node: one agent, and a worker for each slot that a job holds there."""
