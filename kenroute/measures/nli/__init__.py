"""Evidence that needs the NLI model."""
