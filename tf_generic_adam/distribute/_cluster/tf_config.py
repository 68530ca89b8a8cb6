"""Reads `TF_CONFIG`, as TensorFlow, Kubeflow, Vertex AI and SageMaker write it."""

import json
import os
import re
from typing import Any, NoReturn

from tf_generic_adam.distribute._cluster.cluster import Cluster

# "master" is an older name of the chief.
_JOBS = ("chief", "master", "worker", "ps", "evaluator")


def read_tf_config(timeout: float) -> Cluster | None:
    """The cluster that `TF_CONFIG` describes, or None if this process is on its own.

    In the result, a "master" is the "chief", and a cluster with ps tasks always has a chief.
    """
    text = os.environ.get("TF_CONFIG", "")
    try:
        config = json.loads(text.strip() or "{}")
    except json.JSONDecodeError as error:
        raise ValueError(f"TF_CONFIG must be JSON ({error}). Received: {text!r}") from None
    if not isinstance(config, dict):
        raise ValueError(f"TF_CONFIG must have `cluster` and `task`. Received: {text!r}")
    if "sparseCluster" in config:
        _malformed("sparseCluster", config["sparseCluster"], "a `cluster` that lists every task")
    jobs, task = _jobs(config.get("cluster")), config.get("task")
    if isinstance(task, dict) and task.get("type") == "evaluator":
        return Cluster(jobs, "evaluator", 0, timeout)
    if not jobs:
        if isinstance(task, dict) and (task.get("type") == "ps" or _number(task.get("index"))):
            _malformed("cluster", config.get("cluster"), f"given for the task {task}")
        return None
    job, index = _task(task, jobs)
    if "master" in jobs:
        if "chief" in jobs:
            _malformed("cluster.master", jobs["master"], "left out where there is a chief")
        jobs["chief"], job = jobs.pop("master"), job.replace("master", "chief")
    if len(jobs.get("chief", ())) > 1:
        _malformed("cluster.chief", jobs["chief"], "one address")
    if "ps" in jobs:
        if len(workers := jobs.get("worker", [])) + ("chief" in jobs) < 2:
            expected = "at least one address besides the coordinator: the chief, or else worker 0"
            _malformed("cluster.worker", workers, expected)
        if "chief" not in jobs:
            jobs |= {"chief": workers[:1], "worker": workers[1:]}
            if job == "worker":
                job, index = ("worker", index - 1) if index else ("chief", 0)
    return Cluster(jobs, job, index, timeout)


def _jobs(cluster: Any) -> dict[str, list[str]]:
    """The checked addresses of each job that trains."""
    if cluster is not None and not isinstance(cluster, dict):
        _malformed("cluster", cluster, 'an object such as {"worker": ["host:2222"]}')
    jobs, seen = {}, set()
    for job, addresses in (cluster or {}).items():
        if job not in _JOBS:
            _malformed("cluster", job, f"made of the jobs {_JOBS}")
        if not isinstance(addresses, list):
            _malformed(f"cluster.{job}", addresses, 'a list of "host:port"')
        if job == "evaluator" or not addresses:
            continue
        for i, address in enumerate(addresses):
            match = isinstance(address, str) and re.fullmatch(r"[^\s/]+:(\d+)", address)
            if not match or not 0 < int(match[1]) < 2**16 or address in seen:
                _malformed(f"cluster.{job}[{i}]", address, 'a "host:port" of its own')
            seen.add(address)
        jobs[job] = addresses
    return jobs


def _task(task: Any, jobs: dict[str, list[str]]) -> tuple[str, int]:
    """This process's job and index."""
    if not task and sum(map(len, jobs.values())) == 1:
        return next(iter(jobs)), 0
    if not isinstance(task, dict):
        _malformed("task", task, 'an object such as {"type": "worker", "index": 0}')
    job, given = task.get("type"), task.get("index")
    if not isinstance(job, str) or job not in jobs:
        _malformed("task.type", job, f"one of the cluster's jobs, {list(jobs)}")
    index = 0 if given is None and len(jobs[job]) == 1 else _number(given)
    if type(index) is not int or not 0 <= index < len(jobs[job]):
        _malformed("task.index", given, f"an integer from 0 to {len(jobs[job]) - 1}")
    return job, index


def _number(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _malformed(field: str, value: Any, expected: str) -> NoReturn:
    raise ValueError(f"In TF_CONFIG, `{field}` must be {expected}. Received: {value!r}")
