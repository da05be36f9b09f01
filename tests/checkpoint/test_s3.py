"""Checkpoints on an S3 server on loopback, with made-up keys."""

import os
import shutil
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import s3fs

import mxla
from mxla import InputError
from mxla.checkpoint.paths import kvstore_of, open_folder
from tests.support import small

MOCK = {"data.paths": "mock", "model.layers": 1, "eval.every": 0}


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def bucket():
    """A client of its own for the bucket `runs`. Nothing but the server on loopback is asked for anything."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {
        "AWS_ENDPOINT_URL": (endpoint := f"http://127.0.0.1:{port}"),
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": "made-up",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "S3_IGNORE_SUBDOMAIN_BUCKETNAME": "true",
        "MOTO_ALLOW_NONEXISTENT_REGION": "true",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [x for x in os.environ if x.startswith(("AWS_", "FSSPEC_")) or x.lower().endswith("_proxy")]:
            patch.delenv(name)
        for name, value in variables.items():
            patch.setenv(name, value)
        command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            while not is_listening(port):
                assert server.poll() is None
                time.sleep(0.1)
            assert kvstore_of(open_folder("s3://runs/a"))["endpoint"] == endpoint  # Before either client is used.
            client = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False)
            client.mkdir("runs")
            yield client
        finally:
            server.kill()
            server.wait()


def test_a_run_trains_resumes_prunes_and_opens_at_an_address(bucket, tmp_path):
    def names():
        return sorted(path.rpartition("/")[2] for path in bucket.ls("runs/a"))

    alone = mxla.train(small(MOCK, {"train.steps": 6}), out=tmp_path / "alone")
    config = small(MOCK, {"train.steps": 6, "checkpoint": {"folder": "s3://runs/a", "every": 2, "keep": 1}})
    mxla.train(config, out=tmp_path / "run", overrides={"train.stop_every": 3})
    assert names() == ["3"]
    with pytest.raises(InputError, match="belongs to the run"):
        mxla.train(out=shutil.copytree(tmp_path / "run", tmp_path / "copy"))
    bucket.pipe({"runs/a/5/.unfinished": b"", "runs/a/5/weights/manifest.ocdbt": b"cut"})  # As a kill leaves it.
    run = mxla.train(config, out=tmp_path / "run")
    assert names() == ["6"] and not (run.path / "checkpoints").exists()
    assert [row["loss"] for row in run.metrics] == [row["loss"] for row in alone.metrics]
    found, wanted = (mxla.load_model(model)([[1, 2, 3]]) for model in ("s3://runs/a", alone))
    np.testing.assert_array_equal(found, wanted)


def test_a_mistyped_bucket_is_refused_at_the_start_and_not_created(bucket, tmp_path):
    with pytest.raises(InputError, match="Cannot write checkpoints to s3://typo/a"):
        mxla.Trainer(small(MOCK, {"checkpoint.folder": "s3://typo/a"}), out=tmp_path / "run")
    assert not bucket.exists("typo") and not (tmp_path / "run").exists()
