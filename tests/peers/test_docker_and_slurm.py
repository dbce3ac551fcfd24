"""The manual's examples for Docker and Slurm, against daemons that each test starts for itself."""

import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.chat_server import completion
from support.command import free_port, wait_for
from support.docs import example, shell

PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])

SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
AuthInfo=socket={folder}/munge.sock,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=1
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name, path=PATH)]
    if missing:
        pytest.skip(f"needs {', '.join(missing)}")
    # scripts/offline gives any user the id 0, in a user namespace where these daemons cannot run.
    if os.geteuid() or Path("/proc/self/uid_map").read_text().split() != ["0", "0", "4294967295"]:
        pytest.skip(f"needs root to start {programs[0]}")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


class Daemons(ExitStack):
    def __init__(self):
        super().__init__()
        # Not under `tmp_path`: a socket's path must be short, and munged wants one that every user can reach.
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self.folder.chmod(0o755)

    def start(self, *command, until):
        process = self.enter_context(subprocess.Popen(command, cwd=self.folder))
        self.callback(process.terminate)
        wait_for(lambda: process.poll() is not None or until())
        assert process.poll() is None, f"{command} ended"


@pytest.fixture
def daemons(monkeypatch):
    monkeypatch.setenv("PATH", PATH)
    for name in [name for name in os.environ if name.startswith(("DOCKER_", "SLURM_", "SBATCH_", "SCANCEL_"))]:
        monkeypatch.delenv(name)
    with Daemons() as started:
        yield started


@pytest.fixture
def docker(daemons, monkeypatch):
    needs("dockerd", "docker", os.environ.get("GYM_BWRAP") or "bwrap")
    folder = daemons.folder
    monkeypatch.setenv("DOCKER_HOST", host := f"unix://{folder}/docker.sock")
    monkeypatch.setenv("DOCKER_CONFIG", str(folder / "client"))
    # Or dockerd would use the system's containerd and settings, and leave files in these folders.
    hide = 'for each in /run /etc/docker /opt; do [ ! -d $each ] || mount -t tmpfs none $each || exit; done; exec "$@"'
    own = f"--host {host} --data-root {folder}/data --exec-root {folder}/exec --pidfile {folder}/docker.pid"
    plain = "--log-level warn --storage-driver vfs --bridge none --iptables=false --ip-forward=false --ip-masq=false"
    command = ["unshare", "--mount", "sh", "-c", hide, "sh", "dockerd", *own.split(), *plain.split()]
    daemons.start(*command, until=lambda: subprocess.run(["docker", "version"], capture_output=True).returncode == 0)


def pack_a_system_with_python(path):
    """This host's shell and Python, laid out as in Docker's Python images. Another user owns the files."""
    programs = {
        f"bin/{name}": shutil.which(name)
        for name in ("sh", "bash", "cat", "chmod", "head", "mkdir", "rm", "sed", "tar")
    }
    programs["usr/local/bin/python3"] = sys.executable
    libraries = {name[1:]: name for name in re.findall(r"(/\S+) \(0x", run("ldd", *programs.values()))}
    library = Path(sysconfig.get_path("stdlib"))
    modules = {f"usr/local/lib/{library.name}/{name}": library / name for name in ("os.py", "encodings", "lib-dynload")}
    with tarfile.open(path, "w", dereference=True) as archive:
        for name, source in (programs | libraries | modules).items():
            archive.add(source, name, filter=lambda entry: entry.replace(uid=1234, uname="", deep=False))


def test_a_task_runs_on_an_image_that_docker_exported(docker, gym):
    pack_a_system_with_python(system := gym.folder / "system.tar")
    run("docker", "import", "--change", 'CMD ["python3"]', "--change", "ENV FROM_IMAGE=1", system, "python:3.11-slim")

    shell(gym, example("docs/sandboxes.md", "docker export"))

    assert {each.lstat().st_uid for each in (gym.folder / "images").rglob("*")} == {os.geteuid()}
    gym("env", "init", "--sandbox", "sum")
    with (gym.folder / "tasks/sum/task.toml").open("a") as config:
        config.write('[environment]\ndocker_image = "python:3.11-slim"\n')
    solution = gym.folder / "tasks/sum/solution/solve.sh"
    only_in_the_image = '[ -e /.dockerenv ] && [ ! -e /bin/ls ] && [ -z "$FROM_IMAGE" ] || exit'
    solution.write_text(solution.read_text().replace("\n", f"\n{only_in_the_image}\n", 1))
    tested = gym("env", "test", "--tasks", "tasks", "--images", "images")
    assert "its solution scores 1, and doing nothing scores 0" in tested.stdout


@pytest.fixture
def slurm(daemons, monkeypatch):
    needs("slurmctld", "slurmd", "sbatch", "munged", "mungekey", "ip")
    folder, host = daemons.folder, socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder, host=host, ports=[free_port(), free_port()]))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    # Slurm resolves no address on a host that has only 127.0.0.1. The network is that of scripts/offline.
    run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    daemons.callback(run, "ip", "address", "delete", "127.0.0.2/8", "dev", "lo")
    (folder / "spool").mkdir()
    run("mungekey", "--create", f"--keyfile={folder}/munge.key")
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    daemons.start("munged", "-F", f"--socket={folder}/munge.sock", *files, until=(folder / "munge.sock").exists)
    daemons.start("slurmctld", "-D", until=(folder / "slurmctld.pid").exists)
    daemons.start("slurmd", "-D", until=lambda: run("sinfo", "-h", "-p", "usual", "-o", "%t") == "idle")
    yield
    run("scancel", "--full", "--signal=KILL", "--user=root")
    wait_for(lambda: not run("squeue", "-h"))


class Job:
    """The documented script in Slurm's queue. Its model holds back the reply to the second turn, once."""

    def __init__(self, gym, chat_server, *options):
        self.gym, self.chat_server = gym, chat_server
        self.has_stalled, self.has_ended = threading.Event(), threading.Event()
        chat_server.reply = self.reply
        script = example("docs/training.md", "#SBATCH")
        path = gym.folder / "job.sh"
        path.write_text(script.replace("--benchmark gsm8k", "--environment guess_number --limit 1"))
        variables = f"--export=ALL,MODEL_URL={chat_server.url},SCRATCH={gym.folder}"
        self.id = run("sbatch", "--parsable", f"--chdir={gym.folder}", variables, *options, path)
        wait_for(self.has_stalled.is_set)

    def reply(self, body):
        if self.turns()[-1] == 1 and not self.has_stalled.is_set():
            self.has_stalled.set()
            self.has_ended.wait(300)
        return completion("0")

    def turns(self):
        """How many of the model's own replies each request holds. The prompt has an assistant's message too."""
        return [sum(each["content"] == "0" for each in body["messages"]) for body in self.chat_server.requests]

    def log(self):
        return (self.gym.folder / f"slurm-{self.id}.out").read_text()

    def end(self):
        """Its last state, and how often it was requeued."""
        wait_for(lambda: not run("squeue", "-h"), 200)
        self.has_ended.set()
        shown = dict(re.findall(r"(\w+)=(\S*)", run("scontrol", "show", "job", self.id)))
        return shown["JobState"], int(shown["Restarts"])

    def check_that_it_continues(self):
        assert self.end() == ("COMPLETED", 1), self.log()
        assert re.search("Stopped by SIGTERM.*Continuing from the journal.*spared 1 turn", self.log(), re.DOTALL)
        assert self.turns() == [0, 1, 1, 2, 3, 4]  # Only the turn in flight is asked for again.
        assert len(self.gym.rows(f"{self.id}/out.jsonl")) == 1


def test_slurms_warning_requeues_the_job_and_the_run_continues(slurm, gym, chat_server):
    job = Job(gym, chat_server, "--time=3")  # The warning is due after one minute.
    job.check_that_it_continues()
    assert "TIME LIMIT" not in job.log()


def test_a_preempted_job_continues(slurm, gym, chat_server):
    job = Job(gym, chat_server, "--time=60")
    run("sbatch", "--partition=urgent", "--output=/dev/null", "--wrap=true")
    job.check_that_it_continues()
    assert "DUE TO PREEMPTION" in job.log()


def test_a_cancelled_job_stays_cancelled(slurm, gym, chat_server):
    job = Job(gym, chat_server, "--time=60")
    run("scancel", job.id)
    assert job.end() == ("CANCELLED", 0)
