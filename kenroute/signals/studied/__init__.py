"""Papers' methods that any policy can name, and that nothing computes unasked."""
