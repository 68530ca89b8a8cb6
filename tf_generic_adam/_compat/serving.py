"""The private name of TensorFlow that `serving` relies on."""

# `tf.function(jit_compile=True)` sets this attribute on the saved function and on each call of it.
NEEDS_XLA = "_XlaMustCompile"
