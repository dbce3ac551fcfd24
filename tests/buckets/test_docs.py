"""The docs' example with object storage, on a real S3 server."""

from support.command import Gym
from support.docs import example, shell


def test_a_fresh_machine_gets_the_run_from_its_address(bucket, tmp_path):
    command = example("docs/checkpoints.md", "s3://bucket").replace("s3://bucket", bucket.url)
    results = []
    for name in ("first", "fresh"):
        (tmp_path / name).mkdir()
        with Gym(tmp_path / name) as gym:
            bucket.requests.clear()
            shell(gym, command)
            results.append(gym.rows())
    assert results[0] and results[0] == results[1]
    assert any(key.endswith("/gym-checkpoint.json") for key in bucket.sizes("runs/7"))
    assert any(request.method == "GET" and "/gym-packs/" in request.path for request in bucket.requests)
