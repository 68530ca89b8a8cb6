"""The processes of a run: `TF_CONFIG`, the choice of a strategy, timeouts and signals."""
