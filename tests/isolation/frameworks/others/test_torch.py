"""PyTorch's values and process state. tests/real_gpu has the same on a GPU."""

import subprocess
from textwrap import dedent

import pytest

from tests.gpusim.driver import hold
from tests.isolation.frameworks.others.cells import TORCH
from tests.isolation.notebook import Failed
from tests.support.kernels import environment
from tests.support.needs import frameworks_python


@pytest.fixture
def check(as_in_one_process, torch_server):
    return lambda *cells: as_in_one_process(["import torch", *cells], torch_server, torch_server)


def test_training_goes_on_bit_for_bit(check):
    notebook = check(*TORCH)
    assert notebook.eval("model.tied.weight is optimizer.param_groups[0]['params'][6]")


def test_tensors_keep_their_views_gradients_and_hooks(check):
    notebook = check(
        """
        base = torch.arange(6.0); row = base.view(2, 3).T[1]; row.note = "mine"
        w = torch.ones(2, requires_grad=True); w.register_hook(lambda g: g * 10)
        loss = (w * w).sum(); loss.backward()
        odd = [torch.eye(2).to_sparse(), torch.tensor([1j]).conj(), torch.empty(0, 2)]
        odd += [torch.ones(2, dtype=torch.bfloat16), torch.empty(2, device="meta")]
        odd += [torch.float16, torch.device("cuda", 1), base.shape, torch.channels_last]
        odd += [torch.nn.LazyLinear(2)]
        generator = torch.Generator().manual_seed(3); torch.rand(2, generator=generator)
        """,
        "row += 10; w.sum().backward(); print(base, row.note, w.grad, loss.item(), odd)",
        "print(base.resize_(12)[:6], torch.rand(2, generator=generator))",
    )
    assert notebook.eval("(row.tolist(), w.grad.tolist())") == ([11, 14], [30, 30])
    with pytest.raises(Failed, match="its graph stayed there"):
        notebook.isolated("loss.backward()")


def test_a_tensor_and_an_array_go_on_sharing_their_memory(check):
    show = "print(a.tolist(), t.tolist(), own.tolist(), view.tolist())"
    notebook = check(
        "import numpy as np; a = np.zeros((3, 2)); t = torch.from_numpy(a[1:])",
        "own = torch.ones(3)",
        "view = own[1:].numpy(); t += 1",
        f"a *= 2; own += 1; {show}",
        f"t[0] = 5; view[0] = 7; {show}",
    )
    notebook.run("a += 1; view += 1")
    assert notebook.eval("(t.tolist(), own.tolist())") == ([[6, 6], [3, 3]], [2, 8, 3])


def test_a_hook_does_not_replace_one_from_an_earlier_worker(check):
    add = "layer.register_forward_hook(lambda *_: print({})) and None"
    check("layer = torch.nn.Identity()", add.format(1), add.format(2), "layer(0)")


def test_a_later_cell_removes_the_hooks_of_a_tensor(check):
    check(
        "w = torch.ones(1, requires_grad=True); scaling = w.register_hook(lambda g: g * 10)",
        "noting = w.register_post_accumulate_grad_hook(lambda w: print(w.grad))",
        "w.sum().backward()",
        "scaling.remove()",
        "w.sum().backward(); noting.remove()",
        "w.sum().backward(); print(w.grad)",
    )


def test_a_hook_on_all_modules_is_named(check):
    notebook = check()
    notebook.run("import io, sys; sys.stderr = io.StringIO()")
    notebook.run("_ = torch.nn.modules.module.register_module_forward_hook(lambda *_: 2)")
    notebook.isolated("pass")
    (notice,) = notebook.eval("sys.stderr.getvalue()").splitlines()
    assert "_global_forward_hooks" in notice and "%%tfalloc setup" in notice


def test_a_retained_gradient_arrives(check):
    make = "y = torch.ones(1, requires_grad=True) * 2; y.retain_grad(); (y * 3).backward()"
    assert check(make, "print(y.grad)").eval("y.grad.tolist()") == [3]


def test_seeds_and_options_pass_between_workers(check):
    notebook = check(
        """
        torch.manual_seed(5); torch.set_default_dtype(torch.float64); torch.set_grad_enabled(False)
        torch.set_float32_matmul_precision("high"); torch.backends.cudnn.benchmark = True
        """,
        """
        print(torch.rand(2).tolist(), torch.is_grad_enabled(), torch.backends.cudnn.benchmark)
        print(torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.allow_tf32)
        """,
        "print(torch.rand(2).tolist())",
    )
    assert not notebook.eval("torch.cuda.is_initialized()")


@pytest.mark.parametrize(
    ("change", "reading"),
    [
        (
            "torch._dynamo.config.cache_size_limit = {} + 20",
            "torch._dynamo.config.cache_size_limit",
        ),
        (
            "torch.utils.deterministic.fill_uninitialized_memory = bool({})",
            "torch.utils.deterministic.fill_uninitialized_memory",
        ),
        ("torch.hub.set_dir('/models/{}')", "torch.hub.get_dir()"),
        (
            "torch.distributions.Distribution.set_default_validate_args(bool({}))",
            "torch.distributions.Normal(0, 1)._validate_args",
        ),
        (
            "torch.backends.cuda.enable_flash_sdp(bool({}))",
            "torch.backends.cuda.flash_sdp_enabled()",
        ),
    ],
)
def test_an_option_passes_between_workers_however_it_is_set(check, change, reading):
    check(change.format(0), f"print({reading})", change.format(1), f"print({reading})")


def test_modes_that_a_cell_leaves_on_pass_between_workers(check):
    show = "print(torch.eye(1) @ torch.ones(1, 1) / 3, torch.is_anomaly_enabled())"
    check(
        """
        mixed = torch.autocast("cpu", torch.float16); mixed.__enter__()
        torch.autograd.set_detect_anomaly(True); torch.set_printoptions(precision=2, sci_mode=True)
        """,
        show,
        """
        mixed.__exit__(None, None, None); torch.set_printoptions(profile="default")
        w = torch.ones(1, 1, requires_grad=True)
        for _ in range(2):
            with torch.autocast("cpu"):
                print((w @ w).item())
            w.data += 1
        """,
        show,
    )


def test_compiled_and_scripted_code_still_shares_its_weights(check):
    check(
        """
        torch.manual_seed(0)
        model, x = torch.nn.Linear(2, 1), torch.ones(2)
        fast, traced = torch.compile(model, backend="eager"), torch.jit.trace(model, x)
        optimizer = torch.optim.SGD(traced.parameters(), 0.1)
        @torch.compile(backend="eager", fullgraph=True)
        def twice(x):
            return 2 * x + torch.compiler.is_compiling()
        half = torch.jit.trace(lambda x: x / 2, x)
        """,
        """
        traced(x).backward(); optimizer.step()
        print(model(x).item(), fast(x).item(), traced(x).item(), twice(x), half(x))
        """,
    )


def test_a_model_that_moves_to_a_gpu_is_parked(new_notebook, torch_server):
    """With no GPU here, float64 stands for being on one."""
    notebook = new_notebook(torch_server, torch_server)
    notebook.run("""
        import torch
        model = torch.nn.Linear(2, 1); optimizer = torch.optim.Adam(model.parameters())
        both = [model]
    """)
    pretend = (
        "from tfalloc_magic.isolation.frameworks import torch_values as tensors\n"
        "tensors.is_on_gpu = lambda obj: getattr(obj, 'dtype', None) == torch.float64\n"
    )
    step = "model(torch.ones(2).double()).backward(); optimizer.step()\n"
    notebook.quiet(pretend + "model.double()\n" + step)
    assert notebook.eval("[repr(v)[:12] for v in (both[0], model, optimizer)]") == [
        *("<parked Line", "<parked Line", "<parked Adam")
    ]
    steps = "print(int(optimizer.state[both[0].weight]['step']))"
    assert notebook.quiet(pretend + step + steps) == "2\n"
    notebook.quiet(pretend + "model.float()")
    assert notebook.eval("model.weight.shape == (1, 2) and both[0].weight is model.weight")
    assert notebook.eval("int(optimizer.unpark().state[model.weight]['step'])") == 2


# This build has no CUDA, so these stand in for the compiled half of `torch.cuda`, on the simulated
# driver. The half in Python, with its lock and its queue of calls, is the real one.
COMPILED_HALF = f"""
import signal, torch, types
signal.alarm(100)
fractions, card = {{}}, types.SimpleNamespace(total_memory=16 << 30)
torch.version.cuda, torch.cuda._cudart = "12.8", object()
torch.cuda._queued_calls.clear()
torch.cuda._get_device_properties = lambda position: card
torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = lambda position: 0
torch._C._cuda_getDeviceCount = lambda: 1
torch._C._cuda_init = lambda: exec({hold(1)!r}, {{}})
torch._C._cuda_getMemoryFraction = lambda position: fractions.get(position, 1.0)
torch._C._cuda_setMemoryFraction = lambda fraction, at: fractions.update({{at: fraction}})
"""


def test_the_cap_is_set_as_cuda_starts_and_can_only_be_lowered(new_machine):
    source = COMPILED_HALF + dedent("""
        import tfalloc_magic
        tfalloc_magic.allocate(mem="4GB", cap="all")
        print(torch.cuda.is_available(), fractions)
        torch.cuda.init()
        for asked in (0.9, 0.125, 0.5):
            print(fractions[0] * 16384)
            torch.cuda.set_per_process_memory_fraction(asked, 0)
    """)
    env = environment(new_machine("16384").env)
    done = subprocess.run(
        [frameworks_python(), "-c", source], env=env, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["True {}", "3328.0", "3328.0", "2048.0"], done.stderr
    assert "The code asks for 0.9 of the GPU" in done.stderr
