"""The commands that run a user's program, and follow it into its child processes."""
