"""What checkpoints and exports share: their checks, a folder's lease, and moving large tensors."""
