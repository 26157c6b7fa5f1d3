"""The cap against real TensorFlow, and against what people paste."""

import pytest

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
    "odd card": ("11019", "frac=0.37", 4077),
    "small share of a large card": ("143155", "frac=0.02", 2863),
    "at once": ("6144", "frac=0.5 growth=off", 3072),
}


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
    runs["two cards"] = forker.start(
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


def test_each_card_has_its_own_cap_in_the_order_named(filled):
    assert filled["two cards"]().told == [{"1": 500 + 6144 - 768, "0": 500 + 1536 - 768}]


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


def test_code_may_still_hide_the_card(forker, new_machine):
    for hide in (
        "tf.config.set_visible_devices([], 'GPU')",
        "os.environ['CUDA_VISIBLE_DEVICES'] = '-1'",
    ):
        source = f"""tfalloc('gpu=0 mem=4GB')\n{hide}
from tfalloc_magic.gpus import registry as board
tell([float(tf.constant(1.0) + 1), footprint(), len(board.read()[1])])"""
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
def test_unified_memory_is_managed_and_exceeds_the_card(forker, new_machine, use):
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
        from tfalloc_magic.shares import reservations as claims, enforce, plan
        settings = parse("gpu=1 mem=2GB growth=off")
        claim = claims.claim_for_worker(settings, on_wait=print, cancelled=bool)
        os.environ["CUDA_VISIBLE_DEVICES"] = claim.plan.mask
        tf.config.list_physical_devices()
        enforce.enforce(plan.Plan.from_json(claim.plan.to_json()), settings)
        take(2)
        tell(footprint())
    """
    assert forker.run(source, new_machine().env).told == [{"1": 500 + 2048 - 768}]


def test_allocate_in_a_worker_stays_on_the_workers_card(forker, new_machine):
    source = """
        from tfalloc_magic import allocate
        from tfalloc_magic.shares import reservations as claims, enforce
        settings = parse("gpu=1 frac=0.75 growth=off")
        claim = claims.claim_for_worker(settings, on_wait=print, cancelled=bool)
        enforce.enforce(claim.plan, settings)
        allocate(0, 0.125)
        take(2)
        tell(footprint())
    """
    output = forker.run(source, new_machine().env)
    assert output.told == [{"1": 500 + 3072 - 768}] and "present worker" in output.notices[0]


def test_a_tensorflow_without_the_private_names_is_reported(forker, new_machine):
    source = """
        del sys.modules["tensorflow.python.client.device_lib"]._pywrap_device_lib
        tfalloc("gpu=0 mem=2GB")
    """
    assert "not built as expected" in forker.run(source, new_machine().env).notices[0]
