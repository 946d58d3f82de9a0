"""What Word, PowerPoint and Excel files show."""
