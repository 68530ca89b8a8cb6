"""Saving and loading the optimizer's state. `restore.py` has the order of one load."""
