import pytest

from tests.support.scripts import run
from tfalloc_magic.shares.limits import host_memory_free, thread_failure_advice


def test_a_near_limit_is_warned_of_and_nproc_raises_it_for_children():
    source = """
        import resource, subprocess
        from tfalloc_magic import TfallocError, doctor
        from tfalloc_magic.shares import limits
        hard = min(n for n in (resource.getrlimit(resource.RLIMIT_NPROC)[1], 90_000) if n > 0)
        resource.setrlimit(resource.RLIMIT_NPROC, (40, hard))
        tell(tfalloc("gpu=none"))
        try:
            tfalloc(f"nproc={hard + 1}")
        except TfallocError as error:
            tell(str(error))
        tell("ulimit" in tfalloc("nproc=max"))
        tell(int(subprocess.check_output(["bash", "-c", "ulimit -u"])) == hard)
    """
    warning, refusal, warns_again, inherited = run(source).told
    assert "of the 40 that ulimit -u allows" in warning and "nproc=max" in warning
    assert "above the hard limit" in refusal
    assert inherited and not warns_again


@pytest.mark.parametrize(
    "text",
    [
        "RuntimeError: can't start new thread",
        "Check failed: ret == 0 (11 vs. 0)Thread tf_Compute creation via pthread_create() failed.",
        "OpenBLAS blas_thread_init: pthread_create failed for thread 3 of 64",
        "libgomp: Thread creation failed: Resource temporarily unavailable",
        "throwing an instance of 'std::system_error'\n  what():  Resource temporarily unavailable",
    ],
)
def test_a_failure_to_create_a_thread_is_recognised(text):
    assert "threads=4" in thread_failure_advice(text)


def test_other_errors_are_not():
    assert thread_failure_advice("BlockingIOError: Resource temporarily unavailable") is None


@pytest.mark.parametrize(
    ("group", "files"),
    [
        ("0::/hub", {"hub/memory.max": 8192, "hub/memory.high": "max"}),
        ("0::/hub", {"hub/memory.max": "max", "hub/memory.high": 8192}),
        ("4:memory:/hub", {"memory/hub/memory.limit_in_bytes": 8192}),
    ],
)
def test_shared_memory_counts_against_each_limit_of_a_cgroup(tmp_path, group, files):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"{group}\n")
    used = "anon 100\nfile 7900\nshmem 7300\ntotal_rss 100\ntotal_shmem 7300\n"
    for name, limit in files.items():
        (file := tmp_path / "sys/fs/cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{limit}\n")
        file.with_name("memory.stat").write_text(used)
    assert host_memory_free(tmp_path) == 792
