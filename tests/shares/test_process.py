"""What `%tfalloc` does at each stage of TensorFlow's start."""

import pytest

from tests.gpusim.driver import Driver, holder, slice_id, uuid
from tests.support.scripts import run

EIGHT = ",".join(["8192"] * 8)
ATTEMPT = """
def attempt(action, *arguments):
    from tfalloc_magic import TfallocError
    try:
        action(*arguments)
    except TfallocError as error:
        return str(error)
"""


def attempting(source):
    return ATTEMPT.replace("\n", "\n        ") + source


def test_before_the_import_nothing_is_loaded_and_the_import_takes_no_memory(new_machine):
    source = """
        import importlib.util
        tell(tfalloc("gpu=1 mem=4GB growth=off loglevel=off"))
        tell("tensorflow" in sys.modules or "libcuda" in open("/proc/self/maps").read())
        assert importlib.util.find_spec("tensorflow")
        import tensorflow as tf
        tell(footprint())
        tf.test.gpu_device_name()
        take(2)
        tf.get_logger().warning("noise")
        with tf.device("CPU:0"):
            tf.matmul(tf.ones((300, 300)), tf.ones((300, 300)))
        tell(footprint())
    """
    output = run(source, new_machine("6144,24576", MKL_VERBOSE="1", ONEDNN_VERBOSE="1").env)
    line = "GPU 1 (Simulated GPU): 4 GiB of 24 GiB (16.7%) at once, as /GPU:0 in TensorFlow."
    assert output.told == [line, False, {}, {"1": 500 + 3328}]
    assert (output.stderr, len(output.stdout.splitlines())) == ("", 4)


def test_with_no_driver_the_reason_comes_once_and_the_default_level_has_no_banner(new_machine):
    machine = new_machine()
    Driver(machine).unload()
    source = """
        tell([tfalloc("frac=0.5"), tfalloc("frac=0.25")])
        import tensorflow as tf
        tell(float(tf.constant(1.0) + 1))
    """
    output = run(source, machine.env)
    (first, second), two = output.told
    assert first.startswith("Running on the CPU. The NVIDIA driver is not loaded")
    assert (second, two, output.stderr) == ("Running on the CPU.", 2, "")


def test_a_repeat_changes_nothing_and_a_change_is_for_isolated_cells(forker, new_machine):
    source = """
        first = tfalloc("gpu=0 frac=0.5")
        take(2)
        tell(tfalloc("gpu=0 frac=0.5") == first == tfalloc("growth=on"))
        tell(tfalloc("frac=0.8"))
        tell([this_process.in_force().words(), this_process.describe(), reset()])
    """
    same, change, (words, described, was_reset) = forker.run(source, new_machine().env).told
    assert same
    assert "8 GiB of 16 GiB" in change and "frac=0.8 applies to isolated cells only" in change
    assert words == "gpu=0 frac=0.8 growth=on"
    assert "fixed" in described and "8 GiB of 16 GiB" in described
    assert "cannot change here" in was_reset


def test_after_an_uncapped_start_it_says_that_it_is_too_late(forker, new_machine):
    source = "take(2)\ntell(tfalloc('frac=0.5 threads=2'))\ntell(tfalloc('loglevel=off'))"
    share, level = forker.run(source, new_machine().env).told
    assert "frac=0.5 threads=2 applies to isolated cells only" in share
    assert "already imported" in level


def test_after_a_session_that_it_did_not_see_it_warns(forker, new_machine):
    source = "tf.compat.v1.Session()\ntell(tfalloc('gpu=0 mem=800MiB headroom=0'))"
    assert "the cap cannot hold" in forker.run(source, new_machine("32768").env).told[0]


@pytest.mark.core
def test_after_devices_are_listed_a_gpu_can_still_be_chosen(forker, new_machine):
    source = """
        gpus = tf.config.list_physical_devices("GPU")
        tell(tfalloc("gpu=1 mem=2GB growth=off"))
        tell(tf.config.get_visible_devices("GPU") == gpus[1:])
        tf.config.set_visible_devices(gpus[0], "GPU")
        take(2)
        tell(footprint())
    """
    output = forker.run(source, new_machine().env)
    assert output.told[0].startswith("GPU 1 ")
    assert output.told[1:] == [True, {"1": 500 + 1280}]
    assert "outside the settings" in output.notices[0]


def test_after_devices_are_listed_a_hidden_gpu_is_for_isolated_cells(forker, new_machine):
    source = """
        tfalloc("gpu=0 mem=2GB growth=off")
        tf.config.list_physical_devices()
        tell(tfalloc("gpu=1"))
        tell(tfalloc("gpu=auto mem=3GB"))
        take(2)
        tell(footprint())
    """
    hidden, auto, held = forker.run(source, new_machine().env).told
    assert "gpu=1 applies to isolated cells only" in hidden
    assert auto.startswith("GPU 0 ") and held == {"0": 500 + 2304}


def test_gpu_none_works_before_and_after_devices_are_listed(forker, new_machine):
    for first in ("", "tf.config.list_physical_devices()"):
        source = f"{first}\ntell(tfalloc('gpu=none'))\ntell([int(tf.constant(1) + 1), footprint()])"
        output = forker.run(source, new_machine().env)
        assert (output.told, output.stderr) == (["Running on the CPU.", [2, {}]], "")


def test_the_kernel_and_its_workers_count_among_the_given_gpus(forker, new_machine):
    source = """
        from tfalloc_magic.shares import environment
        tell(tfalloc("gpu=1")[:5])
        take(2)
        claim = this_process.hold.claim_for_worker(parse("gpu=0"), on_wait=print, cancelled=bool)
        tell([list(footprint()), claim.plan.describe()[:5]])
        tell(environment.worker_environment()["CUDA_VISIBLE_DEVICES"])
    """
    machine = new_machine(EIGHT, CUDA_VISIBLE_DEVICES="4,6")
    assert forker.run(source, machine.env).told == ["GPU 6", [["6"], "GPU 4"], "4,6"]


def test_half_of_an_inherited_mig_slice(forker, new_machine):
    part = slice_id(0, 0)
    machine = new_machine("40960:A100/10240/20480", CUDA_VISIBLE_DEVICES=uuid(part))
    source = "tell(tfalloc('frac=0.5 growth=off'))\ntake(2)\ntell(footprint())"
    line, held = forker.run(source, machine.env).told
    assert "MIG slice 0" in line and held == {str(part): 500 + 5120 - 768}


def test_with_no_gpu_named_the_codes_own_mask_chooses(forker, new_machine):
    source = """
        tfalloc("frac=0.25 growth=off")
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        take(2)
        tell(footprint())
    """
    output = forker.run(source, new_machine().env)
    assert output.told == [{"1": 500 + 6144 - 768}] and "Now GPU 1" in output.notices[0]


def test_a_refused_line_changes_nothing_and_names_the_holder(new_machine):
    source = """
        from tfalloc_magic.gpus import registry
        tfalloc("gpu=1 mem=2GB")
        share = lambda: (this_process.in_force(), this_process.describe())
        state = lambda: (dict(os.environ), share(), registry.read(registry.Reservation))
        before = state()
        for line in ("gpu=0 frac=0.5 threads=1", "gpu=7", "mem=100MiB", "path=/nowhere", "frac=2"):
            tell(attempt(tfalloc, line))
            assert state() == before, line
    """
    machine = new_machine()
    with holder(machine, 10000) as other:
        refusals = run(attempting(source), machine.env).told
    assert all(refusals)
    assert "mem=5884MiB" in refusals[0] and f"pid {other.pid} (" in refusals[0]


def test_reset_undoes_everything(new_machine):
    source = """
        import resource
        from tfalloc_magic.gpus import registry
        nproc = lambda: resource.getrlimit(resource.RLIMIT_NPROC)
        state = lambda: (dict(os.environ), nproc(), registry.read(registry.Reservation))
        resource.setrlimit(resource.RLIMIT_NPROC, (3000, 4000))
        before = state()
        tfalloc("gpu=1 frac=0.5 threads=1 nproc=max loglevel=off timeout=5m")
        tell([os.environ["OMP_NUM_THREADS"], state()[1], len(registry.read(registry.Reservation))])
        tell([reset(), state() == before, this_process.in_force().given()])
    """
    told = run(source, new_machine(CUDA_VISIBLE_DEVICES="1,0").env).told
    assert told == [["1", [4000, 4000], 1], ["Settings are reset.", True, []]]


def test_after_a_reset_tensorflow_is_as_without_us(forker, new_machine):
    source = "tfalloc('gpu=1 mem=2GB')\nreset()\ntake(2)\ntell(footprint())"
    assert forker.run(source, new_machine().env).told[0]["0"] > 14000


LAPSE = """
        import threading
        from tests.gpusim.driver import hold
        from tfalloc_magic.gpus import registry
        import subprocess
        tfalloc({line!r})
        def let_timers_end():
            for thread in threading.enumerate():
                if thread.name == "tfalloc-hold":
                    thread.join()
        let_timers_end()
        assert not registry.read(registry.Reservation)
        code = hold(20000, 1) + "; print(flush=True); input()"
        env = {{k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        other = subprocess.Popen([sys.executable, "-c", code], env=env, **pipes)
        other.stdout.readline()
"""


def test_a_hold_lapses_and_the_share_is_checked_again_at_the_start(forker, new_machine):
    source = """
        tell([attempt(take, 2), footprint()])
        tfalloc("mem=2GB")
        take(2)
        let_timers_end()
        tell([list(footprint()), [r.size >> 20 for r in registry.read(registry.Reservation)]])
    """
    source = attempting(LAPSE.format(line="gpu=1 frac=0.5 cap=tensorflow") + source)
    (refusal, held), after = forker.run(source, new_machine(_TFALLOC_HOLD="0.2").env).told
    assert "TensorFlow cannot start" in refusal and "mem=4076MiB" in refusal
    assert (held, after) == ({}, [["1"], [2048]])


def test_after_its_hold_has_lapsed_auto_chooses_again(forker, new_machine):
    source = LAPSE.format(line="gpu=auto mem=8GB") + "        take(2); tell(list(footprint()))"
    output = forker.run(source, new_machine(_TFALLOC_HOLD="0.2").env)
    assert output.told == [["0"]] and "Now GPU 0" in output.notices[0]


def test_a_forked_process_uses_its_parents_hold(forker, new_machine):
    source = """
        tfalloc("gpu=0 frac=0.75 growth=off")
        if not os.fork():
            take(2)
            tell(footprint())
            os._exit(0)
        os.wait()
    """
    assert forker.run(source, new_machine().env).told == [{"0": 500 + 12288 - 768}]


def test_it_says_so_when_tensorflow_cannot_see_the_gpu(forker, new_machine):
    machine = new_machine()
    Driver(machine).fail("cuInit", 100)
    output = forker.run("tfalloc('gpu=0 frac=0.5')\ntf.constant(1)", machine.env)
    assert "sees no GPU, so it runs on the CPU" in output.notices[0]


def test_defaults_are_applied_without_looking_at_a_gpu(forker, new_machine):
    source = """
        apply_defaults()
        tell("pynvml" in sys.modules)
        take(2)
        tell(footprint())
    """
    machine = new_machine(TFALLOC_DEFAULTS="gpu=auto mem=2GB growth=off timeout=1h")
    assert forker.run(source, machine.env).told == [False, {"1": 500 + 1280}]


def test_bad_defaults_do_not_stop_the_extension_from_loading(new_kernel):
    kernel = new_kernel(env={"TFALLOC_DEFAULTS": "mem=8"}, load=False)
    assert "In TFALLOC_DEFAULTS: mem=8" in kernel.ok("%load_ext tfalloc_magic").stderr


def test_with_slurm_no_local_gpu_is_checked(new_machine, tmp_path):
    (tmp_path / "srun").touch(0o755)
    env = {**new_machine().env, "PATH": tmp_path}
    told = run("tell(tfalloc('on=slurm gpu=auto:4 mem=80GB'))", env).told
    assert told == ["Isolated cells run on Slurm, with gpu=auto:4 mem=80GiB on=slurm."]


def test_path_chooses_the_tensorflow_that_is_imported(tmp_path):
    package = tmp_path / "lib/python3/site-packages/tensorflow"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("import logging\nget_logger = logging.getLogger\nsite = 1")
    source = f"""
        tell(attempt(tfalloc, "path={tmp_path}"))
        tfalloc("path={package.parent}")
        import tensorflow
        tell(tensorflow.site)
    """
    output = run(attempting(source))
    advice, site = output.told
    assert f"Did you mean path={package.parent}?" in advice and site == 1
    assert "the cap and threads may not hold" in output.notices[0]
