"""What the embedded engine adds for linear attention, whose layers carry a state from token to token."""
