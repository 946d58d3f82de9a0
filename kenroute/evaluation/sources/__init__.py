"""Question files and other tools' logs, read as rows."""
