"""The patch under torch.compile. All that uses the private API of Inductor is in here."""
