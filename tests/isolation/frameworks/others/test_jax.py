"""JAX's values."""

from tests.isolation.frameworks.others.cells import JAX

STARTED = "__import__('jax')._src.xla_bridge.backends_are_initialized()"


def test_training_goes_on_and_the_kernel_starts_no_backend(as_in_one_process, jax_server):
    notebook = as_in_one_process(JAX, jax_server, jax_server)
    assert notebook.eval("repr(key)").startswith("<parked Array () key<fry>")
    assert not notebook.eval(STARTED)


def test_arrays_keep_their_types_and_places(as_in_one_process, jax_server):
    make = """
        import jax, jax.numpy as jnp
        second = jax.devices()[1]
        mesh = jax.make_mesh((2,), ("x",))
        split = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
        arrays = [jnp.array(2.0), jnp.ones((2, 3), "bfloat16").T, jnp.zeros((0, 2))]
        arrays += [jax.device_put(jnp.arange(4), place) for place in (second, split)]
        with jax.enable_x64():
            arrays.append(jnp.arange(2.0) / 3)
        donated, total, double = jnp.ones(3), jnp.sum, jax.vmap(jax.jit(lambda x: 2 * x))
        jax.jit(lambda x: x + 1, donate_argnums=0)(donated)
    """
    use = """
        print([(repr(a), a.tolist(), a.weak_type, a.committed, repr(a.sharding)) for a in arrays])
        print(second, arrays[5].sharding == split, total is jnp.sum, double(arrays[4]))
    """
    notebook = as_in_one_process([make, use], jax_server, jax_server)
    assert not notebook.eval(STARTED)


def test_classes_stay_registered_as_pytrees(as_in_one_process, jax_server):
    define = """
        import dataclasses, jax
        @jax.tree_util.register_dataclass
        @dataclasses.dataclass
        class Point:
            x: float
            name: str = dataclasses.field(metadata={"static": True})
        class Box:
            def __init__(self, item): self.item = item
        jax.tree_util.register_pytree_node(Box, lambda b: ([b.item], None), lambda _, i: Box(*i))
        tree = Box(Point(-1.0, "p")); shape, act = jax.tree.structure(tree), jax.nn.relu
    """
    use = """
        print(jax.tree.leaves_with_path(tree), jax.tree.map(act, tree).item)
        print(shape == jax.tree.structure(tree), act is jax.nn.relu)
    """
    as_in_one_process([define, use], jax_server, jax_server)
