"""What the optimizer remembers: its layout, its variables, and its saved form."""
