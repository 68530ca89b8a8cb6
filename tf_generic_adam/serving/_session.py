"""A program that answers requests as TF Serving does: in a session, by the signature's names.

Its arguments are a SavedModel's folder, a file of requests, a file for the answers, and any
libraries of operations. It imports nothing of this package.
"""

import pathlib
import pickle
import sys


def main(folder: str, requests_file: str, answers_file: str, *libraries: str) -> None:
    # `None` makes an import fail. TensorFlow does without these, and starts sooner.
    for name in ("keras", "tf_keras", "tf_generic_adam", "jax", "pandas"):
        sys.modules[name] = None  # type: ignore[assignment]
    import tensorflow as tf

    v1 = tf.compat.v1
    for library in libraries:
        tf.load_op_library(library)
    with v1.Session(graph=tf.Graph(), config=v1.ConfigProto(device_count={"GPU": 0})) as session:
        graph = v1.saved_model.load(session, [tf.saved_model.SERVING], folder)
        signature = graph.signature_def[tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY]
        outputs = {name: output.name for name, output in signature.outputs.items()}
        answers = [
            session.run(outputs, {signature.inputs[name].name: x for name, x in request.items()})
            for request in pickle.loads(pathlib.Path(requests_file).read_bytes())
        ]
    pathlib.Path(answers_file).write_bytes(pickle.dumps(answers))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        print(f"{type(error).__name__}: {getattr(error, 'message', error)}")
        sys.exit(1)
