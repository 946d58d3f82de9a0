"""Search, and answers from documents."""
