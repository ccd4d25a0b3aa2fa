"""What to minimise. The training loop knows only the `Objective` interface."""
