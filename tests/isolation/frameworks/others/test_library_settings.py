"""The settings of scikit-learn, Optuna, mlflow and JAX need no set-up cell."""

import contextlib

import pytest

from tests.isolation.notebook import Server
from tests.support.needs import frameworks_python


@pytest.fixture(scope="module")
def server_with():
    with contextlib.ExitStack() as stack:
        yield lambda *imports: stack.enter_context(
            contextlib.closing(
                Server("tests.support.libraries", *imports, python=frameworks_python())
            )
        )


@pytest.fixture(scope="module")
def loaded(server_with):
    return server_with("sklearn.impute", "sklearn.linear_model", "mlflow.sklearn", "optuna")


def test_scikit_learn_and_optuna_in_a_worker_that_imports_them_anew(
    new_notebook, server_with, loaded
):
    nb = new_notebook(loaded, server_with())
    nb.run("""
        import optuna, random, sklearn
        from scipy.special import expit
        from sklearn.experimental import enable_iterative_imputer
        from sklearn.preprocessing import StandardScaler
        sklearn.set_config(transform_output="pandas")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        scaler = StandardScaler(); random.seed(0)
    """)
    printed = nb.quiet("""
        from sklearn.impute import IterativeImputer
        import optuna
        print(f"{random.random():.4f}", optuna.logging.get_verbosity())
        print(type(scaler.fit_transform([[1]])).__name__, expit(0))
    """)
    assert printed == "0.8444 40\nDataFrame 0.5\n"


def test_mlflow_has_one_run_with_everything(new_notebook, loaded):
    nb = new_notebook(loaded, loaded)
    nb.quiet("""
        import mlflow
        from sklearn.linear_model import Ridge
        mlflow.set_tracking_uri("file:runs")
        mlflow.set_experiment("trials")
        run = mlflow.start_run(run_name="mine")
    """)
    nb.quiet("mlflow.log_metric('first', 1); mlflow.sklearn.autolog(log_models=False, silent=True)")
    nb.quiet("model = Ridge(alpha=3).fit([[0], [1]], [0, 1])")
    nb.run("mlflow.end_run(); (found,) = mlflow.search_runs(output_format='list')")
    assert nb.eval("(found.info.run_name, found.info.status)") == ("mine", "FINISHED")
    assert nb.eval("(found.data.metrics['first'], found.data.params['alpha'])") == (1, "3")


def test_a_workers_exit_leaves_the_run_open(new_kernel, tmp_path):
    kernel = new_kernel(python=frameworks_python(), env={"CUDA_VISIBLE_DEVICES": ""})
    kernel.ok("import tests.support.libraries")
    kernel.isolated("import mlflow; mlflow.set_tracking_uri('file:runs'); mlflow.start_run(); 1")
    (meta,) = tmp_path.glob("runs/0/*/meta.yaml")
    assert "status: 1" in meta.read_text()  # RUNNING
    assert not kernel.eval("'mlflow' in __import__('sys').modules")


def test_jaxs_options(as_in_one_process, jax_server):
    cells = [
        "import jax; jax.config.update('jax_enable_x64', True); x = jax.numpy.ones(1)",
        "print(x.dtype, jax.numpy.ones(1).dtype); jax.config.update('jax_enable_x64', False)",
        "print(jax.numpy.ones(1).dtype)",
    ]
    as_in_one_process(cells, jax_server)
