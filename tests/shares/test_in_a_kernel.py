"""Shares through the magics, in a real kernel on the simulated driver."""

from tests.support.scripts import PRELUDE

EMPTY = "x = tf.raw_ops.Empty(shape=[2], dtype=tf.uint8); del x"


def test_a_kernel_and_its_workers_each_keep_to_their_share(new_kernel, new_machine):
    machine = new_machine(",".join(["8192"] * 8), CUDA_VISIBLE_DEVICES="4,6")
    kernel = new_kernel(env=machine.env)
    assert kernel.ok("%tfalloc gpu=1 frac=0.75 growth=off").stdout.startswith("GPU 6 ")
    kernel.ok(PRELUDE.replace("from tfalloc_magic.shares.process import Layer, this_process", ""))
    cell = f"""
        import tensorflow as tf
        tf.test.gpu_device_name()
        {EMPTY}
        tf.config.experimental.set_memory_growth(tf.config.list_physical_devices("GPU")[0], False)
        held = footprint()
    """
    kernel.isolated(cell)
    assert kernel.eval("held") == {"6": 500 + 6144 - 768}
    kernel.isolated(cell, "gpu=0 mem=2GB")
    assert kernel.eval("held") == {"4": 500 + 2048 - 768}
    split = """
        for gpu in tf.config.list_physical_devices("GPU"):
            parts = [tf.config.LogicalDeviceConfiguration(memory_limit=1024)] * 2
            tf.config.set_logical_device_configuration(gpu, parts)
    """
    kernel.isolated(split, "gpu=0,1 mem=4GB")
    count = f"{EMPTY}; held = len(tf.config.list_logical_devices('GPU')), footprint()"
    kernel.isolated(count, "gpu=0,1 mem=2GB")
    assert kernel.eval("held") == (4, {"4": 500 + (2048 - 768) // 2, "6": 500})
    kernel.isolated("""
        from tfalloc_magic.isolation.frameworks.tensorflow._compat import runtime as private
        private.LOGICAL_DEVICES(private.context()).clear()  # TensorFlow has no call for this.
    """)

    assert kernel.ok("import tensorflow as tf").stderr == ""
    assert machine.usage(6) == {}
    kernel.ok(EMPTY)
    assert machine.usage(6) == {kernel.pid: 500 + 6144 - 768}
    assert "isolated cells only" in kernel.ok("%tfalloc frac=0.5").stdout
    refusal = kernel.fails("%%tf_isolated\n1").error
    assert "this process" in refusal and "mem=2316MiB" in refusal

    # Unloading removes the patches that can go. Those of the cap stay while a share is in force.
    kernel.ok("""
        from tfalloc_magic.isolation.frameworks.tensorflow._compat import graphs as data
        from tfalloc_magic.isolation.frameworks.tensorflow._compat import runtime as state
        def patched():
            names = data.NEXT_ELEMENT, data.GET_SEED, state.FILE_WRITER_INIT, data.FROM_GENERATOR
            return ["tfalloc_magic" in name().__code__.co_filename.split("/") for name in names]
    """)
    assert kernel.eval("patched()") == [True, True, True, True]
    kernel.ok("%unload_ext tfalloc_magic")
    assert kernel.eval("patched()") == [False, False, False, True]
    kernel.ok(
        "tf.config.experimental.set_memory_growth(tf.config.list_physical_devices()[-1], True)"
    )
    assert kernel.eval("[int(n) for n in tf.data.Dataset.range(2)]") == [0, 1]
