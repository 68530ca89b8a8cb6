"""Runs a round, which is one step on every replica and one update, under each strategy."""
