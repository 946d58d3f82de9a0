"""What the commands read from a terminal or a pipe, and what they show there."""
