"""One update: `order` has its steps, and `rule` its equations."""
