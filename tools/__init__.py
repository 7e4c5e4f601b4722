"""Build and development tools. They are in the source distribution but not installed."""
