"""Publishing: on a disk, on a mounted bucket and at a URL, with exports that race or are killed."""

import concurrent.futures
import errno
import os
import pathlib
import re
import shutil
import socket
import tempfile
import uuid

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import small_model

from tf_generic_adam import serving
from tf_generic_adam._saving import finite, lease
from tf_generic_adam._saving.lease import Lease
from tf_generic_adam.serving import _versions
from tf_generic_adam.serving._scratch import scratch_folder

gfile = tf.io.gfile
FILES = ["assets.extra/warmup", "saved_model.pb", "variables/data", "variables/index"]


class Interrupted(BaseException):
    pass


def source(folder, text):
    for name in FILES:
        (folder / text / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / text / name).write_text(text)
    return folder / text


def contents(version):
    return {
        f"{folder}/{name}".removeprefix(f"{version}/"): gfile.GFile(f"{folder}/{name}").read()
        for folder, _, names in gfile.walk(version)
        for name in names
    }


def unsupported(*args):
    raise OSError(errno.ENOTSUP, "Operation not supported")


@pytest.fixture(params=["disk", "mount", "url"])
def base(request, tmp_path, monkeypatch):
    if request.param == "mount":
        monkeypatch.setattr(os, "link", unsupported)
        monkeypatch.setattr(os, "rename", unsupported)
    return f"ram://{uuid.uuid4().hex}/m" if request.param == "url" else str(tmp_path / "a b*?/m")


def before_each_step(monkeypatch, action):
    for owner, name in [(gfile, "copy"), (gfile, "rename"), (os, "rename")]:

        def step(*args, original=getattr(owner, name), **kwargs):  # noqa: B008
            action()
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, step)


def test_racing_exports_each_get_a_whole_version(base, tmp_path):
    gfile.makedirs(f"{base}/9")
    tf.io.write_file(f"{base}/9/saved_model.pb", "older")
    sources = [source(tmp_path, text) for text in "abcdef"]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        versions = list(pool.map(lambda folder: _versions.publish(folder, base), sources))
    assert sorted(map(int, gfile.listdir(base))) == list(range(9, 16))
    for folder, version in zip(sources, versions):
        assert contents(version) == dict.fromkeys(FILES, folder.name)


@pytest.mark.parametrize("name, number", [(f"lease-{'0' * 32}", 1), ("saved_model.pb", 2)])
def test_a_leased_number_is_given_up_only_if_it_was_filled(name, number, tmp_path, monkeypatch):
    base, acquire = f"ram://{uuid.uuid4().hex}/m", Lease.acquire

    def acquire_beside_a_rival(lease):
        is_ours = acquire(lease)
        if not gfile.exists(f"{base}/1/{name}"):
            tf.io.write_file(f"{base}/1/{name}", "of another export")
        return is_ours

    monkeypatch.setattr(Lease, "acquire", acquire_beside_a_rival)
    assert _versions.publish(source(tmp_path, "a"), base) == f"{base}/{number}"
    assert contents(f"{base}/1")[name] == "of another export"


def test_a_server_never_finds_a_graph_without_the_rest(base, tmp_path, monkeypatch):
    seen = []
    before_each_step(monkeypatch, lambda: seen.append(contents(f"{base}/1")))
    version = _versions.publish(source(tmp_path, "a"), base)
    assert len(seen) > len(FILES) and not any("saved_model.pb" in files for files in seen)
    assert contents(version) == dict.fromkeys(FILES, "a")


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("steps", [2, len(FILES)])
def test_an_export_that_stops_leaves_nothing_to_load(base, steps, killed, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.01)
    left = iter(range(steps))

    def stop():
        if next(left, None) is None:
            raise Interrupted

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        before_each_step(patch, stop)
        if killed:
            patch.setattr(gfile, "rmtree", lambda folder: None)
            patch.setattr(lease, "_remove", lambda path: None)
            patch.setattr(Lease, "_renew", lambda self: None)
        _versions.publish(source(tmp_path, "a"), base)
    assert bool(gfile.listdir(base)) == killed and not gfile.exists(f"{base}/1/saved_model.pb")
    version = _versions.publish(source(tmp_path, "b"), base)
    assert contents(version) == dict.fromkeys(FILES, "b")
    assert [gfile.join(base, name) for name in gfile.listdir(base)] == [version]


def test_on_a_bucket_only_a_killed_export_loses_its_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.1)
    base = f"ram://{uuid.uuid4().hex}/m"
    for name in (f"1/lease-{'0' * 32}", "1/variables/data", "2/variables/of another program"):
        tf.io.write_file(f"{base}/{name}", "text")
    for number in (3, 4):
        gfile.makedirs(f"{base}/{number}")
    assert (running := Lease(f"{base}/3")).acquire()
    assert _versions.publish(source(tmp_path, "a"), base) == f"{base}/5"
    assert sorted(gfile.listdir(base)) == ["2", "3", "5"] and running.is_held()
    running.release()


def test_an_export_that_was_frozen_and_cleared_starts_again(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.01)
    monkeypatch.setattr(Lease, "_renew", lambda self: None)
    base, rename, moves = f"ram://{uuid.uuid4().hex}/m", gfile.rename, iter(range(99))

    def rename_and_freeze(*args, **kwargs):
        rename(*args, **kwargs)
        if not next(moves):
            _versions.publish(source(tmp_path, "b"), base)

    monkeypatch.setattr(gfile, "rename", rename_and_freeze)
    assert contents(_versions.publish(source(tmp_path, "a"), base)) == dict.fromkeys(FILES, "a")
    assert sorted(gfile.listdir(base)) == ["2", "3"]


def test_only_the_temporary_folder_of_a_killed_export_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with scratch_folder() as running:
        # A copy is as a kill leaves it: the files without the lock.
        shutil.copytree(running, f"{running}-killed")
        with monkeypatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: "another machine")
            with scratch_folder():
                assert len(os.listdir(tmp_path)) == 3
        with scratch_folder() as new:
            assert set(tmp_path.iterdir()) == {running, new}
    assert not os.listdir(tmp_path)


def test_a_large_weight_is_checked_in_parts(monkeypatch):
    sizes, is_finite = [], tf.math.is_finite
    monkeypatch.setattr(finite, "_PART", 4)
    monkeypatch.setattr(tf.math, "is_finite", lambda x: sizes.append(len(x)) or is_finite(x))
    weight = keras.Variable(np.array([[0] * 5, [0] * 4 + [np.inf]], "float32"), name="table")
    assert finite.first_nonfinite([weight]) == "table" and sizes == [4, 4, 2]


@pytest.mark.parametrize("steps", range(len(FILES) + 1))
def test_an_export_that_another_overtakes_copies_again(base, steps, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.2)
    count, versions = iter(range(1000)), {}

    def overtake():
        if next(count) == steps:
            versions["b"] = _versions.publish(source(tmp_path, "b"), base)

    before_each_step(monkeypatch, overtake)
    versions["a"] = _versions.publish(source(tmp_path, "a"), base)
    assert len(gfile.listdir(base)) == 2
    for text in "ab":
        assert contents(versions[text]) == dict.fromkeys(FILES, text)


@pytest.mark.parametrize(
    "base_dir, message",
    [
        ("units=[64,32]/model", "free of `[`"),
        ("back\\slash", "free of `[`"),
        ("file", "/file' is not"),
        ("file/model", "/file' is not"),
        ("", "a folder"),
        (None, "a folder"),
        (pathlib.Path("ram://models"), "drops a slash"),
        ("unknown://models", "a file system that TensorFlow has"),
    ],
)
def test_a_folder_that_no_server_could_load_from(base_dir, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=f"`base_dir` must be .*{re.escape(message)}"):
        serving.export(small_model(), base_dir)
    assert os.listdir(tmp_path) == ["file"]
