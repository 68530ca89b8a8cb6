"""The settings of the optimizer: what each may be, when it may change, and whom it selects."""
