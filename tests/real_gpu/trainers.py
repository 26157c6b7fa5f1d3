"""The same small training in each framework, with all of its state on the GPU.

Each source defines `step()`, which returns a loss, and `weights`, a value on the GPU.
"""

TENSORFLOW = """
    import numpy as np, tensorflow as tf
    from tensorflow import keras
    keras.utils.set_random_seed(0)
    tf.config.experimental.enable_op_determinism()
    x = np.random.rand(2048, 32).astype("float32")
    batches = iter(
        tf.data.Dataset.from_tensor_slices((x, x.sum(axis=1))).shuffle(2048).repeat().batch(64)
        .prefetch(2)
    )
    layers = [keras.layers.Dense(64, "relu"), keras.layers.Dropout(0.1), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((32,)), *layers])
    model.compile("adam", "mse", jit_compile=False)
    def step(): return float(model.train_on_batch(*next(batches)))
    weights = tf.range(4.0) + 1
"""
TORCH = """
    import torch
    torch.manual_seed(0)
    layers = torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1)
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    def step():
        x = torch.rand(64, 32, device="cuda")
        loss = ((model(x)[:, 0] - x.sum(1)) ** 2).mean()
        optimizer.zero_grad(); loss.backward(); optimizer.step()
        return loss.item()
    weights = torch.arange(4.0, device="cuda") + 1
"""
JAX = """
    import os, jax, jax.numpy as jnp
    # Autotuning picks kernels by timing them, so that two ordinary runs could differ.
    os.environ["XLA_FLAGS"] = os.getenv("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0"
    state = [jax.random.key(0), jnp.zeros(32)]
    @jax.jit
    def update(key, w):
        key, draw = jax.random.split(key)
        x = jax.random.uniform(draw, (64, 32))
        loss, slope = jax.value_and_grad(lambda w: (((x * w).sum(1) - x.sum(1)) ** 2).mean())(w)
        return loss, key, w - 0.01 * slope
    def step():
        loss, *state[:] = update(*state)
        return float(loss)
    weights = jnp.arange(4.0) + 1
"""
CUPY = """
    import cupy
    cupy.random.seed(0)
    w = cupy.zeros(32)
    def step():
        x = cupy.random.rand(64, 32)
        error = (x * (w - 1)).sum(1)
        w[:] -= 0.02 * (x * error[:, None]).mean(0)
        return float((error ** 2).mean())
    weights = cupy.arange(4.0) + 1
"""
TRAINERS = {"tensorflow": TENSORFLOW, "torch": TORCH, "jax": JAX, "cupy": CUPY}
