"""One update: `update` has its steps in order, and `rule` its equations."""
