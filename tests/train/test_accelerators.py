"""What can be shown of accelerators without one."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from train.models.state_space import DiagonalSystem, responses

import input_pipeline as ip
from tests.helpers import small_source
from tests.photos import write_classes
from tests.training import CONFIGS, VARIANTS, dataset_for, write_all_data
from train import main, shipped_config
from train.hosts import StopRequests
from train.learner import Learner
from train.run import open_task
from train.tasks.probes import fit_probe


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_every_full_config_lowers_for_tpu_and_cuda(name, tmp_path, monkeypatch):
    """The models, batches and precision are the real ones. Only the data is small."""
    config = shipped_config(f"{name}:full")
    config.data_dir = str(write_all_data(tmp_path / "data"))
    if config.dataset == "imagenet2012":
        config.dataset = str(write_classes(tmp_path / "photos"))
    config.dataset = dataset_for(config, config.data_dir)
    small = {"generator.size": 20, "per_class": 1, "backbone": "resnet"}
    config.update_from_flattened_dict({k: v for k, v in small.items() if k.split(".")[0] in config})
    task = open_task(config)
    learner = Learner(task)
    step = jax.export.export(learner.train_step, platforms=["tpu", "cuda"])
    exported = step(learner.initial_state.eval_shape(), *task.data.train.raw(0), StopRequests().stop_flags())
    assert exported.platforms == ("tpu", "cuda") and "bf16" in exported.mlir_module()
    assert jnp.bfloat16 not in {each.dtype for each in exported.out_avals}
    if not task.data.info.encoded:
        monkeypatch.setattr("train.cpu.is_slow_in_a_loop", lambda *_: False)
        arguments = task.data.train.on_device(), np.int32(1), StopRequests().stop_flags()
        steps = jax.export.export(learner.train_steps, platforms=["tpu"])
        exported = steps(learner.initial_state.eval_shape(), *arguments)
        assert exported.out_tree.unflatten(exported.out_avals)[1].learning_rate.size > 1


def products(function, *arguments):
    """Its matrix products, as a TPU's compiler is given them."""
    module = jax.export.export(jax.jit(function), platforms=["tpu"])(*arguments).mlir_module()
    return [line for line in module.splitlines() if re.search("stablehlo.(dot|convolution)", line)]


def in_full_precision(lines):
    return bool(lines) and all("precision = [HIGHEST, HIGHEST]" in line for line in lines)


def test_transforms_multiply_in_full_precision():
    steps = ip.random_resized_crop(6), ip.resize(4, antialias=True), ip.color_jitter(saturation=0.1, hue=0.1)
    more = ip.grayscale(), ip.normalize(), ip.one_hot(4), ip.mixup(0.2), ip.add_noise(0.1)
    loader = ip.Loader(small_source(), 8, transform=ip.chain(*steps, *more))
    assert in_full_precision(products(loader.transform.__call__, *loader.raw(0)))


def test_the_state_space_kernel_and_its_gradient_multiply_in_full_precision():
    graph, state = nnx.split(DiagonalSystem(2, 4, (1e-4, 0.1), "inverse", nnx.Rngs(0)))
    gradient = jax.value_and_grad(
        lambda state, u: responses(u, 0, nnx.merge(graph, state)).sum(), argnums=(0, 1)
    )
    lines = products(lambda u: jax.tree.leaves(gradient(state, u)), np.ones((2, 1, 16), np.float32))
    assert len(lines) >= 9 and in_full_precision(lines)


def test_a_probe_is_fitted_in_full_precision():
    rows = np.ones((8, 3), np.float32), np.zeros(8, np.int32), np.ones(8, bool)
    assert in_full_precision(products(lambda *rows: tuple(fit_probe(*rows, num_classes=2)), *rows))


@pytest.mark.parametrize("name", [name for name in VARIANTS if ":full" in name])
def test_eight_and_sixteen_devices_divide_every_full_batch(name):
    assert shipped_config(name).batch_size % 16 == 0


def test_a_full_device_gets_advice(monkeypatch, capsys):
    def full(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9GiB.")

    for name, stand_in in {"_run_mode": full, "command_line.set_up_logging": int, "cpu.tune": int}.items():
        monkeypatch.setattr(f"train.main.{name}", stand_in)
    monkeypatch.setattr("train.command_line.parse", lambda *_: (None, None))
    with pytest.raises(SystemExit):
        main.main()
    assert "Lower --config.batch_size" in capsys.readouterr().err
