"""Settings that obstore cannot use. Those that get as far as a request have keys and an endpoint on loopback."""

import os

import pytest

from gym_adapters.storage import places
from gym_core import StorageError

pytestmark = pytest.mark.anyio

HIDDEN = "hidden-value"
ENDPOINTS = [
    "",
    "localhost",
    "127.0.0.1:9",
    "ftp://127.0.0.1",
    "http://",
    "http://127.0.0.1:9 ",
    "http://127.0.0.1:9\n",
    '"http://127.0.0.1:9"',
    "http://127.0.0.1:99999",
    "http://127.0.0.1:port",
    "http://127.0.0.999",
    "http://[::1",
    "http://[::1]x",
    "http://xn--0.localhost",
    "http://127.0.0.1:9/a b",
    f"http://user:{HIDDEN}@127.0.0.1:9",
    f"http://127.0.0.1:9?key={HIDDEN}",
]
CASES = [
    *(("s3", "AWS_ENDPOINT_URL", each) for each in ENDPOINTS),
    ("s3", "AWS_ENDPOINT_URL_S3", "localhost"),
    ("s3", "AWS_ACCESS_KEY_ID", f"{HIDDEN}\r"),
    ("s3", "AWS_SECRET_ACCESS_KEY", f"{HIDDEN}\n"),
    ("s3", "AWS_SECRET_ACCESS_KEY", f"{HIDDEN}\udcff"),
    ("s3", "AWS_SECRET_ACCESS_KEY", None),
    ("s3", "AWS_SESSION_TOKEN", f"{HIDDEN}\n"),
    ("s3", "AWS_REGION", "us-east-1\n"),
    ("s3", "AWS_VIRTUAL_HOSTED_STYLE_REQUEST", HIDDEN),
    ("s3", "AWS_CONDITIONAL_PUT", HIDDEN),
    ("s3", "AWS_SERVER_SIDE_ENCRYPTION", HIDDEN),
    ("az", "AZURE_STORAGE_ENDPOINT", "localhost:9"),
    ("az", "AZURE_STORAGE_ACCOUNT_NAME", "account\n"),
    ("az", "AZURE_STORAGE_ACCOUNT_KEY", HIDDEN),
    ("gs", "GOOGLE_BASE_URL", "localhost:9"),
]


@pytest.fixture(autouse=True)
def other_stores(bucket, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    relay = bucket.variables["AWS_ENDPOINT_URL"]
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", relay)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "account")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "a2V5")
    monkeypatch.setenv("GOOGLE_BASE_URL", relay)
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")


@pytest.mark.parametrize(("scheme", "name", "value"), CASES, ids=ascii)
async def test_a_bad_setting_is_named_and_not_shown(bucket, monkeypatch, capfd, scheme, name, value):
    if value is None:
        monkeypatch.delenv(name)
    else:
        monkeypatch.setenv(name, value)
    with pytest.raises(StorageError, match=rf"\${name}\b") as raised:
        await places.place_of(f"{scheme}://bucket/run", 5).folders()
    assert HIDDEN not in str(raised.value) and "$AWS_REGION and" not in str(raised.value)
    assert (capfd.readouterr().err, bucket.requests) == ("", [])


def test_a_region_must_fit_into_a_host_s_name_only_without_an_endpoint(bucket, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "US East")
    assert str(places.place_of(bucket.url, 5)) == bucket.url
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    with pytest.raises(StorageError, match=r"\$AWS_REGION must be"):
        places.place_of(bucket.url, 5)


@pytest.mark.parametrize("url", ["https://s3.example.com", "HTTP://my_store:9000/", "http://[::1]:9000/a/b%20c"])
def test_sound_endpoints_and_other_programs_variables_pass(bucket, monkeypatch, url):
    for name, value in {"AWS_ENDPOINT_URL": url, "AWS_PAGER": "", "AZURE_ENDPOINT": "none"}.items():
        monkeypatch.setenv(name, value)
    assert str(places.place_of(bucket.url, 5)) == bucket.url


def test_the_command_gives_one_line_for_a_bad_setting(bucket, gym):
    command = ["eval", "run", "--environment", "guess_number", "--engine", "scripted", "-o", "out.jsonl"]
    done = gym(*command, "--checkpoint-dir", f"{bucket.url}/run", env={"AWS_ENDPOINT_URL": "localhost:9"}, status=1)
    [line] = done.stderr.splitlines()
    assert "$AWS_ENDPOINT_URL must be a URL" in line
