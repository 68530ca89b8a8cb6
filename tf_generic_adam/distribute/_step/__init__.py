"""Traces the model's step for one replica, and records its changes in place of making them."""
