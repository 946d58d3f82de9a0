"""Spend caps, and the ledger that keeps them across processes and restarts."""
