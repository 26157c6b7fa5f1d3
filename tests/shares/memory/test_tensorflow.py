"""The cap against real TensorFlow, and against what people paste."""

import pytest

from tests.support.scripts import Forker
from tfalloc_magic.shares.memory.tensorflow import _compat
from tfalloc_magic.system.private_names import Attribute, Member

GPUS = "gpus = tf.config.list_physical_devices('GPU')\n"
V1 = "v1 = tf.compat.v1\nconfig = v1.ConfigProto()\n"
LIMIT = "tf.config.LogicalDeviceConfiguration(memory_limit={})".format

# The source, and a part of the notice that it must draw.
BOILERPLATE = {
    "none": ("", None),
    "growth": (GPUS + "for gpu in gpus: tf.config.experimental.set_memory_growth(gpu, True)", None),
    "growth after the start": (
        GPUS + "take(2)\ntf.config.experimental.set_memory_growth(gpus[0], True)",
        None,
    ),
    "visible": (GPUS + "tf.config.set_visible_devices(gpus[0], 'GPU')", None),
    "device name": ("assert tf.test.gpu_device_name() == '/device:GPU:0'", None),
    "local devices": ("list_local_devices()", None),
    "session": (V1 + "config.gpu_options.allow_growth = True\nv1.Session(config=config)", None),
    "plain session": (V1 + "v1.Session()", None),
    "interactive session": (V1 + "v1.InteractiveSession()", None),
    "session with a fraction": (
        V1 + "config.gpu_options.per_process_gpu_memory_fraction = 0.9\n"
        "config.gpu_options.visible_device_list = '0'\nv1.Session('', None, config)",
        "asks for 22118 MiB",
    ),
    "session for the CPU": (V1 + "config.device_count['GPU'] = 0\nv1.Session(config=config)", None),
    "larger limit": (
        GPUS + f"tf.config.experimental.set_virtual_device_configuration(gpus[0], [{LIMIT(9001)}])",
        "asks for 9001 MiB",
    ),
    "mask": ("os.environ['CUDA_VISIBLE_DEVICES'] = '0'", "CUDA_VISIBLE_DEVICES=0 is ignored"),
    "keras": (
        "import keras\nkeras.backend.clear_session()\n"
        "backend = getattr(getattr(tf.compat.v1.keras, 'backend', None), 'get_session', bool)()",
        None,
    ),
}
SIZES = {
    "odd size": ("24576", "mem=4097MiB", 4097),
    "odd headroom": ("24576", "mem=4GB headroom=601MiB", 4096),
    "odd GPU": ("11019", "frac=0.37", 4077),
    "small share of a large GPU": ("143155", "frac=0.02", 2863),
    "at once": ("6144", "frac=0.5 growth=off", 3072),
}


@pytest.fixture(scope="module")
def forker(new_machine, tmp_path_factory):
    forker = Forker(new_machine().env, lambda: tmp_path_factory.mktemp("fork"))
    yield forker
    forker.close()


@pytest.fixture(scope="module")
def filled(forker, new_machine):
    """All run at once, because TensorFlow waits 10 s before it gives up on an allocation."""
    runs = {}
    for name, (source, _) in BOILERPLATE.items():
        runs[name] = forker.start(
            "from tensorflow.python.client.device_lib import list_local_devices\n"
            f"tfalloc('gpu=1 mem=3001MiB')\n{source}\ntell(fill())",
            new_machine("6144,24576").env,
        )
    for name, (card, line, _) in SIZES.items():
        runs[name] = forker.start(f"tfalloc({line!r})\ntell(fill())", new_machine(card).env)
    runs["two GPUs"] = forker.start(
        "tfalloc('gpu=1,0 frac=0.25')\ntake(5000)\ntell(fill('GPU:1'))",
        new_machine("6144,24576").env,
    )
    runs["two logical devices"] = forker.start(
        f"tfalloc('gpu=0 mem=3GB')\n{GPUS}"
        f"tf.config.set_logical_device_configuration(gpus[0], [{LIMIT(1025)}, {LIMIT(513)}])\n"
        "take(1000)\ntell(fill('GPU:1'))",
        new_machine().env,
    )
    return runs


@pytest.mark.core
@pytest.mark.parametrize("name", BOILERPLATE)
def test_a_filled_share_holds_under_boilerplate(filled, name):
    output, notice = filled[name](), BOILERPLATE[name][1]
    assert output.told == [{"1": 500 + 2232}]
    assert [notice in line for line in output.notices] == [True] * bool(notice)


@pytest.mark.parametrize("name", SIZES)
def test_a_filled_share_holds_for_any_size(filled, name):
    assert SIZES[name][2] - 340 < filled[name]().told[0]["0"] <= SIZES[name][2]


def test_each_gpu_has_its_own_cap_in_the_order_named(filled):
    assert filled["two GPUs"]().told == [{"1": 500 + 6144 - 768, "0": 500 + 1536 - 768}]


def test_the_users_own_logical_devices_are_kept_within_the_share(filled):
    output = filled["two logical devices"]()
    assert (output.told, output.notices) == ([{"0": 500 + 1024 + 512}], [])


def test_growth_takes_memory_as_needed_or_all_at_once(forker, new_machine):
    source = "tfalloc('gpu=0 mem=4GB growth={}')\ntake(2)\ntell(footprint()['0'])"
    assert forker.run(source.format("on"), new_machine().env).told[0] < 600
    assert forker.run(source.format("off"), new_machine().env).told == [500 + 4096 - 768]


def test_tensorflow_reports_the_cap_as_its_own(forker, new_machine):
    source = f"""tfalloc('gpu=0 mem=4GB')\n{GPUS}
tell([d.memory_limit for d in tf.config.get_logical_device_configuration(gpus[0])])
tell(footprint())"""
    assert forker.run(source, new_machine().env).told == [[3328], {}]


def test_code_may_still_hide_the_gpu(forker, new_machine):
    for hide in (
        "tf.config.set_visible_devices([], 'GPU')",
        "os.environ['CUDA_VISIBLE_DEVICES'] = '-1'",
    ):
        source = f"""tfalloc('gpu=0 mem=4GB')\n{hide}
from tfalloc_magic.gpus import registry
tell([float(tf.constant(1.0) + 1), footprint(), len(registry.read(registry.Reservation))])"""
        assert forker.run(source, new_machine().env).told == [[2, {}, 0]]


def test_an_allocator_that_ignores_the_cap_is_named(forker, new_machine):
    source = """
        tfalloc("gpu=0 mem=4GB")
        os.environ["TF_GPU_ALLOCATOR"] = "cuda_malloc"
        tell(tfalloc("gpu=0 mem=4GB"))
        tf.config.list_logical_devices()
    """
    output = forker.run(source, new_machine().env)
    assert "ignores the cap" in output.told[0]
    assert "TF_GPU_ALLOCATOR=cuda_malloc selects" in output.notices[0]


SESSION = f"""{V1}
with tf.Graph().as_default(), v1.Session(config=config) as session:
    shape = v1.placeholder(tf.int32, [2])
    session.run(tf.raw_ops.Empty(shape=shape, dtype=tf.uint8).op, {{shape: [2500, 1 << 20]}})
"""


@pytest.mark.parametrize("use", ["take(2500)", SESSION], ids=["eager", "session"])
def test_unified_memory_is_managed_and_exceeds_the_gpu(forker, new_machine, use):
    source = f"tfalloc('frac=2 unified=on')\n{use}\ntell([footprint(), footprint(managed=True)])"
    plain, managed = forker.run(source, new_machine("2048").env).told[0]
    assert plain == {"0": 500}
    assert 2500 <= managed["0"] <= 4096 - 768


@pytest.mark.core
def test_threads_bounds_the_pools(forker, new_machine):
    source = """
        import numpy, threadpoolctl
        tfalloc("gpu=none threads=1")
        tf.config.threading.set_intra_op_parallelism_threads(8)
        tf.matmul(tf.ones((300, 300)), tf.ones((300, 300)))
        tell(tf.config.threading.get_intra_op_parallelism_threads())
        tell(tf.config.threading.get_inter_op_parallelism_threads())
        tell(max(pool["num_threads"] for pool in threadpoolctl.threadpool_info()))
    """
    output = forker.run(source, new_machine().env)
    assert output.told == [1, 1, 1]
    assert "threads=1 bounds" in output.notices[0]


def test_a_worker_is_capped_after_listing_devices_under_the_plans_mask(forker, new_machine):
    source = """
        from tfalloc_magic.shares import plan
        settings = parse("gpu=1 mem=2GB growth=off")
        claim = this_process.hold.claim_for_worker(settings, on_wait=print, cancelled=bool)
        os.environ["CUDA_VISIBLE_DEVICES"] = claim.plan.mask
        tf.config.list_physical_devices()
        start_as_worker(plan.Plan.from_json(claim.plan.to_json()), settings)
        take(2)
        tell(footprint())
    """
    assert forker.run(source, new_machine().env).told == [{"1": 500 + 2048 - 768}]


def test_allocate_in_a_worker_stays_on_the_workers_gpu(forker, new_machine):
    source = """
        from tfalloc_magic import allocate
        settings = parse("gpu=1 frac=0.75 growth=off")
        claim = this_process.hold.claim_for_worker(settings, on_wait=print, cancelled=bool)
        start_as_worker(claim.plan, settings)
        allocate(0, 0.125)
        take(2)
        tell(footprint())
    """
    output = forker.run(source, new_machine().env)
    assert output.told == [{"1": 500 + 3072 - 768}] and "present worker" in output.notices[0]


NAMES = [name for name, value in vars(_compat).items() if isinstance(value, Member | Attribute)]
STARTS = {
    "op": "",
    "session": "tf.compat.v1.Session()",
    "device name": "tf.test.gpu_device_name()",
}
CAPPED = {"1": 500 + 2048 - 768}
# The ways to start that a name can affect, beside an op.
AFFECTS = {"SESSION_INIT": ["session"], "LIST_LOCAL": ["device name"]}
AFFECTS |= {name: ["session", "device name"] for name in ("CONTEXT", "CONFIG_GETTER")}
# Without any other name, the cap must still hold for an op.
VITAL = ("CONFIG", "CONFIG_GETTER")


def without(name):
    """Returns the source that makes a declared name one that TensorFlow does not have."""
    field = "name" if isinstance(getattr(_compat, name), Attribute) else "path"
    return f"from {_compat.__name__} import {name}\n{name}.{field} += '_gone'\n"


@pytest.mark.core
@pytest.mark.parametrize(
    ("name", "start"), [(name, start) for name in NAMES for start in ["op", *AFFECTS.get(name, [])]]
)
def test_a_missing_name_costs_only_its_own_feature(forker, new_machine, name, start):
    source = f"""{without(name)}tfalloc("gpu=1 mem=2GB growth=off")\n{STARTS[start]}
take(2)
tell(footprint())"""
    output = forker.run(source, new_machine().env)
    held, notices = output.told[0], "\n".join(output.notices)
    assert "_gone is missing or has changed" in notices
    assert list(held) == ["1"]
    if start == "op" and name not in VITAL:
        assert held == CAPPED
    else:
        assert held == CAPPED or "may not hold" in notices


def test_a_changed_signature_costs_only_its_own_feature(forker, new_machine):
    source = """
        from tensorflow.python.client.session import BaseSession
        BaseSession.__init__ = lambda self, target="", graph=None, options=None: None
        tfalloc("gpu=1 mem=2GB growth=off")
        take(2)
        tell(footprint())
    """
    output = forker.run(source, new_machine().env)
    assert output.told == [CAPPED]
    assert ["if a Session starts" in notice for notice in output.notices] == [True]


def test_a_worker_reports_what_its_fork_server_could_not_patch(forker, new_machine):
    source = f"""{without("SERVER_INIT")}memory.tensorflow.prepare_fork_server()
if os.fork():
    os._exit(os.wait()[1] != 0)
print("forked", file=sys.stderr)
settings = parse("gpu=1 mem=2GB")
claim = this_process.hold.claim_for_worker(settings, on_wait=print, cancelled=bool)
start_as_worker(claim.plan, settings)"""
    in_worker = forker.run(source, new_machine().env).stderr.partition("forked")[2]
    assert "if a Server starts" in in_worker


def test_installing_the_cap_makes_no_context(forker, new_machine):
    source = """
        tfalloc("gpu=1 mem=2GB")
        tell(sys.modules["tensorflow.python.eager.context"].context_safe() is None)
    """
    assert forker.run(source, new_machine().env).told == [True]


@pytest.mark.parametrize(
    "first",
    ["tfalloc('gpu=1 mem=2GB growth=off')", "apply_defaults()"],
    ids=["planned", "deferred"],
)
def test_unloading_keeps_a_cap_that_is_not_yet_fixed(forker, new_machine, first):
    source = f"""
        from tfalloc_magic.system import patches
        {first}
        patches.uninstall()
        take(2)
        tell(footprint())
    """
    machine = new_machine(TFALLOC_DEFAULTS="gpu=1 mem=2GB growth=off")
    assert forker.run(source, machine.env).told == [CAPPED]


def test_with_no_share_the_patches_are_removed_and_can_come_back(forker, new_machine):
    source = """
        from tensorflow.python.eager.context import Context
        from tfalloc_magic.system import patches
        state = lambda: (dict(vars(Context)), tf.distribute.Server.__init__)
        before = state()
        tfalloc("gpu=0 mem=4GB")
        reset()
        tell(state() == before)
        patches.uninstall()
        tell(state() == before)
        tfalloc("gpu=1 mem=2GB growth=off")
        take(2)
        tell(footprint())
    """
    assert forker.run(source, new_machine().env).told == [False, True, CAPPED]
