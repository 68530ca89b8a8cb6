"""The live state of an optimizer: its counters, its slots, and how those are laid out."""
