"""A real Slurm cluster on loopback: munged, a controller and three node daemons."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.kernels import wait_until
from tests.support.needs import need

SEARCH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
PROGRAMS = ("munged", "slurmctld", "slurmd", "srun", "squeue", "scancel", "sbatch", "scontrol")

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={home}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmdParameters=config_overrides
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/%n.pid
SlurmctldLogFile={home}/controller.log
SlurmdLogFile={home}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=4000
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=task=1
JobAcctGatherParams=OverMemoryKill
SchedulerParameters=sched_min_interval=0,batch_sched_delay=0
ReturnToService=2
KillWait=2
GresTypes=gpu,shard
NodeName=DEFAULT CPUs=2 RealMemory=16000
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} Gres=gpu:2,shard:4
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]}
NodeName=n3 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[3]}
PartitionName=gpu Nodes=n1 Default=YES State=UP
PartitionName=cpu Nodes=n2 State=UP
PartitionName=both Nodes=n1,n2 State=UP
PartitionName=aside Nodes=n3 State=UP
"""
# Any two character devices will do as the GPUs' files.
GRES = """
NodeName=n1 Name=gpu File=/dev/null
NodeName=n1 Name=gpu File=/dev/zero
NodeName=n1 Name=shard Count=4
"""


def free_ports(count):
    """Returns that many different ports, which were free a moment ago."""
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


class Cluster:
    """Node n1 has two GPUs, and the others none. Slurm's commands find the cluster through `env`.

    A job in the partition "aside", on n3, can run for as long as the cluster and disturb no test.
    """

    def __init__(self):
        missing = [name for name in PROGRAMS if not shutil.which(name, path=SEARCH)]
        need(not missing, f"needs Slurm and munge: no {', '.join(missing)}")
        need(os.geteuid() == 0, "slurmd must run as root to start jobs")
        self.home = home = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
        home.chmod(0o755)
        (home / "state").mkdir()
        (home / "munge.key").write_bytes(os.urandom(128))
        (home / "munge.key").chmod(0o600)
        (home / "gres.conf").write_text(GRES)
        (home / "slurm.conf").write_text(
            CONFIGURATION.format(
                home=home,
                host=socket.gethostname().partition(".")[0],
                ports=free_ports(4),
                user=getpass.getuser(),
            )
        )
        self.env = {"SLURM_CONF": str(home / "slurm.conf")}
        self._daemons = []

    def _environment(self):
        own = {k: v for k, v in os.environ.items() if not k.startswith("SLURM_")}
        return {**own, "PATH": SEARCH, **self.env}

    def _start(self, *command):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._daemons.append(subprocess.Popen(command, env=self._environment(), **quiet))

    def run(self, *command):
        return subprocess.run(
            command, env=self._environment(), capture_output=True, text=True, timeout=60
        ).stdout

    def jobs(self, partitions="gpu,cpu,both"):
        """Returns the state of each job that is queued or running, by id."""
        listing = self.run("squeue", "-h", "-o", "%i %T", "-p", partitions)
        return dict(line.split() for line in listing.splitlines())

    def start(self):
        """Starts the daemons, and waits until all nodes take jobs."""
        files = [
            f"--{kind}-file={self.home}/munge.{kind}" for kind in ("key", "log", "pid", "seed")
        ]
        self._start(
            "munged", "--foreground", "--force", f"--socket={self.home}/munge.socket", *files
        )
        wait_until((self.home / "munge.socket").exists)
        self._start("slurmctld", "-D")
        for node in ("n1", "n2", "n3"):
            self._start("slurmd", "-D", "-N", node)
        wait_until(lambda: self.run("sinfo", "-h", "-o", "%t").split() == ["idle"])

    def cancel_all(self, partitions="gpu,cpu,both"):
        if jobs := self.jobs(partitions):
            self.run("scancel", *jobs)
            wait_until(lambda: not self.jobs(partitions))

    def close(self):
        try:
            self.cancel_all("gpu,cpu,both,aside")
        finally:
            for daemon in reversed(self._daemons):
                daemon.terminate()
                daemon.wait()
            shutil.rmtree(self.home)
