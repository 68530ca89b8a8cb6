"""Reads and runs an export."""

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel


def saved(version):
    with tf.io.gfile.GFile(f"{version}/saved_model.pb", "rb") as file:
        return SavedModel.FromString(file.read()).meta_graphs[0]


def inputs_of(version):
    """The dtype and the shape of each input, with -1 for a free size."""
    return {
        name: (tf.as_dtype(x.dtype).name, [dim.size for dim in x.tensor_shape.dim])
        for name, x in saved(version).signature_def["serving_default"].inputs.items()
    }


def operations_of(version):
    functions = saved(version).graph_def.library.function
    return {node.op for function in functions for node in function.node_def}


class Server:
    """Like TF Serving, runs the graph in a session, and feeds it tensors of any shape."""

    def __init__(self, version):
        self.signature = saved(version).signature_def["serving_default"]
        self.session = tf.compat.v1.Session(graph=tf.Graph())
        with self.session.graph.as_default():
            tf.compat.v1.saved_model.load(self.session, ["serve"], str(version))

    def __call__(self, **inputs):
        specs, outputs = self.signature.inputs, self.signature.outputs
        # `Session.run` would compare the shapes itself, in Python.
        run = self.session._make_callable_from_options(
            CallableOptions(
                feed=[specs[name].name for name in inputs],
                fetch=[output.name for output in outputs.values()],
            )
        )
        dtypes = {name: tf.as_dtype(spec.dtype).as_numpy_dtype for name, spec in specs.items()}
        return dict(zip(outputs, run(*(np.asarray(x, dtypes[n]) for n, x in inputs.items()))))
