"""Edits a saved graph so that a stock server can run it: on a CPU, without XLA or Python."""

import copy
import pathlib

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef, FunctionDefLibrary
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tf_generic_adam._compat.serving import NEEDS_XLA
from tf_generic_adam.serving._cpu_operations import Replacement, replacement_for
from tf_generic_adam.serving._saved_model import SIGNATURE_NAME

# A part of an operation's name, and why the server cannot run it.
_UNSERVABLE = {
    "PyFunc": "calls back into this Python process. Replace `tf.numpy_function` or "
    "`tf.py_function` with TensorFlow operations, or move that step to the client",
    "Cudnn": "needs a GPU. Use Keras' `LSTM` or `GRU`, outside any `tf.function` of your own",
    "Xla": "needs XLA, which the server has off. Write that step with `keras.ops`",
}


def make_servable(folder: pathlib.Path, specs: dict[str, tf.TensorSpec]) -> set[str]:
    """Edits the SavedModel in `folder`, and returns the names of the operations that it runs."""
    file = folder / tf.saved_model.SAVED_MODEL_FILENAME_PB
    saved = SavedModel.FromString(file.read_bytes())
    _name_inputs(saved.meta_graphs[0].signature_def[SIGNATURE_NAME], specs)
    library = saved.meta_graphs[0].graph_def.library
    for function in list(library.function):
        _edit(function, library)
    operations = {node.op for function in library.function for node in function.node_def}
    _refuse_unservable(operations)
    file.write_bytes(saved.SerializeToString(deterministic=True))
    # This optional checksum is that of the graph as it was.
    (folder / "fingerprint.pb").unlink(missing_ok=True)
    return operations


def _name_inputs(signature: SignatureDef, specs: dict[str, tf.TensorSpec]) -> None:
    """Gives the inputs the model's own names, in place of the identifiers of their specs."""
    tensors = copy.deepcopy(signature).inputs
    signature.ClearField("inputs")
    for name, spec in specs.items():
        signature.inputs[name].CopyFrom(tensors[spec.name])


def _edit(function: FunctionDef, library: FunctionDefLibrary) -> None:
    for node in function.node_def:
        # The server has none of the GPUs or tasks of this machine.
        if node.device not in ("", "/device:CPU:0"):
            node.ClearField("device")
        if replacement := replacement_for(node, function):
            _replace(node, replacement, library)
    for owner in (function, *function.node_def):
        if NEEDS_XLA in owner.attr:
            del owner.attr[NEEDS_XLA]


def _replace(node: NodeDef, replacement: Replacement, library: FunctionDefLibrary) -> None:
    """Turns the node into a call. Its result is still named `output`, so no reader changes."""
    function = tf.function(replacement.function, autograph=False)
    traced = function.get_concrete_function(*replacement.inputs)
    library.function.extend([traced.function_def, *traced.graph.as_graph_def().library.function])
    node.op = "PartitionedCall"
    # Names that start with an underscore are notes, such as the result's shape, and still hold.
    for name in [name for name in node.attr if not name.startswith("_")]:
        del node.attr[name]
    node.attr["f"].func.name = traced.function_def.signature.name
    node.attr["Tin"].list.type.extend(x.dtype.as_datatype_enum for x in traced.inputs)
    node.attr["Tout"].list.type.extend(x.dtype.as_datatype_enum for x in traced.outputs)


def _refuse_unservable(operations: set[str]) -> None:
    for operation in sorted(operations):
        for part, reason in _UNSERVABLE.items():
            if part in operation:
                raise ValueError(
                    f"TF Serving cannot run the model's operation `{operation}`, so nothing was "
                    f"exported. It {reason}."
                )
