"""Every private name of Keras and TensorFlow that the package relies on."""
