"""Cells that train, for the tests on the CPU and on a real GPU. Each prints exact results."""

KERAS = [
    """
    import keras, numpy as np
    keras.utils.set_random_seed(1)
    x = np.random.normal(size=(32, 4)).astype("f"); y = x.sum(1)
    class Scale(keras.layers.Layer):
        def build(self, shape): self.by = self.add_weight(shape=(), initializer="ones")
        def call(self, x): return x * self.by
    inputs, shared = keras.Input((4,)), keras.layers.Dense(8)
    hidden = keras.layers.Dropout(0.3)(keras.layers.BatchNormalization()(Scale()(shared(inputs))))
    model = keras.Model(inputs, keras.layers.Dense(1)(hidden))
    optimizer = keras.optimizers.AdamW(0.01, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_list=[shared.kernel])
    model.compile(optimizer, "mse", metrics=["mae"])
    def train():
        history = model.fit(x, y, batch_size=16, epochs=2, verbose=0)
        print(history.history, shared.get_weights()[0].tobytes().hex(), int(optimizer.iterations))
        return history
    """,
    *["history = train()"] * 3,
]

TORCH = [
    """
    import torch
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(1)
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.norm = torch.nn.GRU(4, 4), torch.nn.BatchNorm1d(4)
            self.first, self.tied = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
            self.tied.weight = self.first.weight
            self.last = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(4, 4))
        def forward(self, x):
            x = torch.nn.functional.dropout(self.norm(self.rnn(self.first(x))[0]), 0.3)
            return self.last(self.tied(x))
    """,
    """
    model = Net().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loader = torch.utils.data.DataLoader(torch.randn(16, 4), 8, shuffle=True)
    def train():
        for batch in loader:
            optimizer.step()  # With the gradients that the last batch, or the last cell, left.
            optimizer.zero_grad()
            loss = model(batch.to(device)).square().mean()
            loss.backward()
        schedule.step()
        print(loss.item(), model.tied.weight.tolist(), schedule.get_last_lr())
    """,
    *["train()"] * 2,
]

JAX = [
    """
    import functools, jax, jax.numpy as jnp
    from jax.example_libraries import optimizers
    key = jax.random.key(1)
    start, update, weights_of = optimizers.adam(0.1)
    state, noise = start({"w": jnp.ones(3)}), 0.5
    @functools.partial(jax.jit, static_argnames="size")
    def step(state, key, size):
        key, other = jax.random.split(key)
        x = jax.random.normal(other, (size, 3)) * noise
        measure = jax.value_and_grad(lambda weights: jnp.sum((x @ weights["w"]) ** 2))
        loss, gradients = measure(weights_of(state))
        return update(0, gradients, state), key, loss
    """,
    *["state, key, loss = step(state, key, size=4); print(loss, weights_of(state))"] * 2,
]
