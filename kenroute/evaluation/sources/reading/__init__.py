"""The one reader of question files and logs: from a file in any layout to its records."""
