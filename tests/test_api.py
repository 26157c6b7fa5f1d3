from tests.gpusim.driver import Driver, holder
from tests.support.scripts import run


def test_allocate_is_silent_holds_and_raises_when_it_is_too_late(new_machine):
    source = """
        from tfalloc_magic import allocate
        assert allocate(1, 0.25, growth=False) is None
        take(2)
        allocate(gpu=1, percentage=0.25)
        tell(footprint())
        try:
            allocate(1, 0.5)
        except ValueError as error:
            tell(str(error))
    """
    output = run(source, new_machine().env)
    assert output.told[0] == {"1": 500 + 6144 - 768} and "already started" in output.told[1]
    assert (len(output.stdout.splitlines()), output.stderr) == (2, "")


def test_it_raises_what_tf_alloc_raises(new_machine):
    source = """
        import pytest
        from tfalloc_magic import TfallocError, allocate
        for kind, calls in {
            IndexError: [(2, 0.5), (-1, 0.5)],
            ValueError: [(0, 0), (0, -0.1), (0, 1.5), (0, 50), (0, 0.5)],
        }.items():
            for call in calls:
                with pytest.raises(kind) as raised:
                    allocate(*call)
                tell(isinstance(raised.value, TfallocError))
        with pytest.raises(ValueError, match="does not take keep"):
            allocate(keep=True)
    """
    machine = new_machine()
    with holder(machine, 10000):
        assert run(source, machine.env).told == [True] * 7


def test_the_gpus_and_the_largest_share(new_machine):
    source = """
        from tfalloc_magic import current, get_gpu_objects
        gpus = get_gpu_objects()
        card = gpus[1]
        tell([len(gpus), gpus.num_gpu, [gpu.device_id for gpu in gpus.gpus]])
        tell([card.gpu_name, card.total_memory, card.used_memory, card.freed_memory])
        tell(gpus.state(True, False, False, True, False, False))
        current(gpu_id=True, percentage_of_used=True)
        card.allocate(0.75)
        tell(this_process.describe())
    """
    machine = new_machine("16384:A,24576:B", CUDA_VISIBLE_DEVICES="1,0")
    with holder(machine, 3596, device=1):
        output = run(source, machine.env)
    assert output.told[:2] == [[2, 2, [0, 1]], ["A", 16384, 4096, 12288]]
    assert output.told[2].endswith("GPU ID: 1 || Free: 12288.0")
    assert "GPU ID: 1 || Percentage of Use: 0.25" in output.stdout
    assert "GPU 1 (A): the largest share that fits is 0.75" in output.stdout
    assert "GPU 0 (A): 12 GiB" in output.told[3]


def test_with_no_driver_it_says_why(new_machine):
    machine = new_machine()
    Driver(machine).mismatch()
    source = """
        from tfalloc_magic import allocate, current, get_gpu_objects
        current()
        allocate(percentage=0.5)
        tell(len(get_gpu_objects()))
    """
    output = run(source, machine.env)
    assert output.told == [0] and "mismatched" in output.stdout
    assert "Running on the CPU" in output.notices[0]
