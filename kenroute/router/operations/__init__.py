"""Running in production: the log, audits, shadow mode and drift."""
