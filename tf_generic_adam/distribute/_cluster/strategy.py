"""Chooses the strategy, and remembers its cluster."""

import functools
import weakref

import tensorflow as tf

from tf_generic_adam import _checks, _timeout
from tf_generic_adam._compat import distribute as _private
from tf_generic_adam.distribute._cluster import serving_tasks
from tf_generic_adam.distribute._cluster.cluster import Cluster
from tf_generic_adam.distribute._cluster.multi_worker import (
    MultiWorkerMirroredStrategy,
    communication,
)
from tf_generic_adam.distribute._cluster.tf_config import read_tf_config

_clusters: weakref.WeakKeyDictionary[tf.distribute.Strategy, Cluster] = weakref.WeakKeyDictionary()


def get_strategy(
    cpu_replicas: int | None = None, *, timeout: float | None = None
) -> tf.distribute.Strategy:
    """The strategy that `TF_CONFIG` describes. Call it before any other use of TensorFlow.

    Without `TF_CONFIG` this is a `MirroredStrategy`, with workers alone a
    `MultiWorkerMirroredStrategy`, and with ps tasks a `ParameterServerStrategy`. There, worker
    and ps tasks serve inside this call, and exit when the chief does. An evaluator is no part of
    the cluster, and gets a strategy of its own. A process with a single GPU gets TensorFlow's
    default strategy, under which Keras compiles the model with XLA.

    >>> get_strategy(cpu_replicas=2).num_replicas_in_sync
    2

    Args:
        cpu_replicas: Without `TF_CONFIG`, mirror over this many logical CPUs, not the GPUs.
        timeout: Seconds to wait for other tasks, here and in each round of `fit`. The default
            is the environment's `GENERIC_ADAM_TIMEOUT`, or 300.
    """
    if cpu_replicas is not None:
        _checks.integer("cpu_replicas", cpu_replicas, 1, ", or None")
    seconds = (
        _timeout.from_environment() if timeout is None else _checks.positive("timeout", timeout)
    )
    cluster = read_tf_config(seconds)
    if cluster is None or cluster.job == "evaluator" or sum(map(len, cluster.jobs.values())) == 1:
        return _mirrored(cpu_replicas)
    spec = tf.train.ClusterSpec(cluster.jobs)
    resolver = functools.partial(
        tf.distribute.cluster_resolver.SimpleClusterResolver,
        spec,
        task_type=cluster.job,
        task_id=cluster.index,
        rpc_layer="grpc",
    )
    if "ps" not in cluster.jobs:
        gpus = len(tf.config.get_visible_devices("GPU"))
        arguments = resolver(num_accelerators={"GPU": gpus}), communication(gpus)
        make = functools.partial(MultiWorkerMirroredStrategy, *arguments)
        strategy = cluster.call_or_time_out(lambda: _private.without_health_checks(make))
    elif cluster.is_chief:
        cluster.wait_for()
        strategy = cluster.call_or_time_out(
            lambda: tf.distribute.ParameterServerStrategy(resolver())
        )
        serving_tasks.supervise(cluster)
    else:
        serving_tasks.serve(cluster)
    _clusters[strategy] = cluster
    return strategy


def is_chief() -> bool:
    """Whether this process should write files. In a multi-worker run, only one worker should.

    >>> is_chief()
    True
    """
    cluster = read_tf_config(_timeout.DEFAULT_SECONDS)
    return cluster is None or cluster.is_chief


def is_evaluator() -> bool:
    cluster = read_tf_config(_timeout.DEFAULT_SECONDS)
    return cluster is not None and cluster.job == "evaluator"


def cluster_of(strategy: tf.distribute.Strategy) -> Cluster | None:
    """The cluster of a strategy, or None for one process. The user may have made the strategy."""
    resolver = _private.resolver_of(strategy)
    if strategy in _clusters or not (resolver and resolver.cluster_spec()):
        return _clusters.get(strategy)
    jobs = resolver.cluster_spec().as_dict()
    jobs.pop("evaluator", None)
    job, index = resolver.task_type or "chief", resolver.task_id or 0
    return Cluster(jobs, job, index, _timeout.from_environment())


def _mirrored(cpu_replicas: int | None) -> tf.distribute.Strategy:
    if cpu_replicas is None:
        # Keras turns XLA off under any strategy but the default one.
        has_one_gpu = len(tf.config.list_logical_devices("GPU")) == 1
        return tf.distribute.get_strategy() if has_one_gpu else tf.distribute.MirroredStrategy()
    try:
        logical = [tf.config.LogicalDeviceConfiguration()] * cpu_replicas
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], logical
        )
    except RuntimeError:
        if (count := len(tf.config.list_logical_devices("CPU"))) < cpu_replicas:
            expected = f"at most {count}, or come before any other use of TensorFlow"
            _checks.refuse("cpu_replicas", cpu_replicas, expected)
    # In one process's memory, a plain sum beats a ring of collectives.
    devices = [f"/cpu:{i}" for i in range(cpu_replicas)]
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())
