"""What Keras' `fit`, `evaluate` and `predict` are given: a function, callbacks and batches."""
