"""What checkpoints and exports share: their checks, and the lease on a bucket's folder."""
