"""The folder that child processes find first on PYTHONPATH. Whatever is added here, they see."""
