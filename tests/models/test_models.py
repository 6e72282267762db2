import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.scipy import stats
from train.models import transformer
from train.models.state_space import ChannelMix, DiagonalSystem, StateSpaceModel, responses
from train.models.vae import Gaussian

import input_pipeline as ip
from benchmarks.accelerator import programs
from train import models
from train.tasks.probes import fit_probe
from train.tasks.vae import bernoulli_log_likelihood

KEY = jax.random.key(0)


@pytest.mark.parametrize("length", [1, 64, 150])
def test_the_chunked_state_space_layer_equals_its_recurrence(length):
    systems = [DiagonalSystem(3, 4, (1e-2, 0.1), kind, nnx.Rngs(0)) for kind in ("inverse", "linear")]
    u = np.random.RandomState(0).randn(3, 2, length)
    expected = 0.5 * u
    for system, times in zip(systems, (range(length), range(length)[::-1]), strict=True):
        state, (rate, weight) = 0, (np.asarray(each)[:, None] for each in system.discretized())
        for t in times:
            state = np.exp(rate) * state + u[..., t, None]
            expected[..., t] += (weight * state).sum(axis=-1).real
    np.testing.assert_allclose(nnx.jit(responses)(u, 0.5, *systems), expected, atol=1e-5)


def test_a_pool_mixes_neighbouring_steps_of_one_sequence():
    layer, x = ChannelMix(1, 1, nnx.Rngs(0), pool=2), np.float32([[[1, 2, 3], [4, 5, 6]]])
    layer.kernel.set_value(np.float32([[10], [1]]))
    assert layer(x).tolist() == [[[12, 30], [45, 60]]]


def test_airbench_whitens_its_patches_and_starts_as_the_identity():
    images = np.random.RandomState(0).randn(50, 8, 8, 2).cumsum(axis=2).astype(np.float32) + 3
    model = nnx.jit(lambda: models.Airbench((8, 8, 2), 3, widths=(20,), rngs=nnx.Rngs(0)))()
    model.start_from(images)
    ours, negatives = np.split(np.reshape(model.whitening(images), (-1, 16)), 2, axis=1)
    np.testing.assert_allclose(ours.T @ ours / len(ours), np.eye(8), atol=0.01)
    np.testing.assert_array_equal(ours, -negatives)
    assert not nnx.state(model.whitening, nnx.Param)
    kernel = np.asarray(model.layers[0].conv.kernel[...])
    assert np.count_nonzero(kernel[..., :16]) == 16 == np.count_nonzero(kernel[1, 1].diagonal())
    assert np.linalg.norm(kernel) == pytest.approx(20**0.5, rel=1e-5)


def test_airbenchs_test_views_are_the_papers_and_for_evaluation_alone(monkeypatch):
    monkeypatch.setattr(models.Airbench, "_logits", lambda _, images: images[:, 1, 1])
    model = nnx.eval_shape(
        lambda: models.Airbench((4, 4, 1), 1, widths=(4,), test_views=True, rngs=nnx.Rngs(0))
    )
    x = np.random.RandomState(0).rand(4, 4).astype(np.float32)
    assert model(x[None, ..., None]) == x[1, 1]
    model.eval()
    expected = (x[1, 1] + x[1, 2]) / 4 + (x[0, 0] + x[0, 1] + x[2, 2] + x[2, 3]) / 8
    assert float(model(x[None, ..., None])[0, 0]) == pytest.approx(expected)


def test_attention_in_blocks_is_exact(monkeypatch):
    monkeypatch.setattr(transformer, "_QUERIES_AT_ONCE", 4)
    inputs = jax.random.normal(KEY, (3, 2, 13, 2, 4))
    np.testing.assert_allclose(
        transformer.attention_in_blocks(*inputs), nnx.dot_product_attention(*inputs), atol=1e-5
    )


@pytest.mark.parametrize(("depth", "count"), [(18, 11_689_512), (50, 25_557_032)])
def test_resnets_have_the_standard_parameter_counts(depth, count):
    model = nnx.eval_shape(lambda: models.ResNet((224, 224, 3), 1000, depth=depth, rngs=nnx.Rngs(0)))
    assert sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))) == count


def test_the_unet_keeps_any_shape():
    def run(images):
        return models.UNet(3, widths=(4, 8, 8), patch=2, attention=True, rngs=nnx.Rngs(0))(images)

    assert jax.eval_shape(run, jnp.zeros((2, 27, 13, 3))).shape == (2, 27, 13, 3)


def test_the_elbos_terms_have_their_closed_forms():
    posterior = Gaussian(jnp.array([[0.0, 0.0], [3.0, 0.0]]), jnp.log(jnp.array([[1.0, 1.0], [1.0, 4.0]])))
    np.testing.assert_allclose(posterior.kl_to(), [0, 4.5 + 1.5 - np.log(2)], atol=1e-6)
    logits, images = jnp.full((1, 1, 2, 1), np.log(3)), jnp.array([1.0, 0.0]).reshape(1, 1, 2, 1)
    np.testing.assert_allclose(bernoulli_log_likelihood(logits, images), [np.log(0.75 * 0.25)], atol=1e-6)


def test_the_autoencoding_term_equals_its_definition():
    again, z, rho = Gaussian(jnp.array([0.5, -1.0]), jnp.array([-3.0, -2.0])), jnp.array([0.4, -0.7]), 0.975
    draws = jax.vmap(again.sample)(jax.random.split(KEY, 100_000))
    log_prior = stats.norm.logpdf(draws, rho * z, np.sqrt(1 - rho**2))
    entropy = -stats.norm.logpdf(draws, again.mean, jnp.exp(again.log_variance / 2))
    assert again.consistency_with(z, rho) == pytest.approx(
        float((log_prior + entropy).sum(axis=1).mean()), abs=0.03
    )


@pytest.mark.slow
@pytest.mark.optimized  # it runs far longer than it compiles
@pytest.mark.parametrize("eta", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_the_sampler_recovers_a_mixture_from_its_ideal_denoiser(schedule, eta):
    alpha_bars = ip.recipes.noise_schedule(schedule)
    means, weights, variance = jnp.array([-1.0, 1.0]), jnp.array([0.3, 0.7]), 0.04

    def ideal(noisy, t):
        share = jnp.asarray(alpha_bars)[t]
        spread, gaps = share * variance + 1 - share, noisy[:, None] - share**0.5 * means
        belief = jax.nn.softmax(jnp.log(weights) - gaps**2 / (2 * spread))
        return (belief * (means + share**0.5 * variance / spread * gaps)).sum(axis=1)

    samples = np.asarray(models.ddim_sample(ideal, alpha_bars, KEY, (5000,), steps=1000, eta=eta))
    upper = samples[samples > 0]
    np.testing.assert_allclose([len(upper) / 5000, upper.mean(), upper.std()], [0.7, 1, 0.2], atol=0.02)


def test_a_probe_finds_a_linear_rule_and_ignores_masked_rows():
    features = np.random.RandomState(0).randn(600, 3)
    labels, mask = features.argmax(axis=1), np.arange(600) < 300
    features = features * [1, 100, 0.01] + 5
    probe = fit_probe(features, np.where(mask, labels, 0), mask, 3)
    assert np.mean(probe.logits(features[300:]).argmax(axis=1) == labels[300:]) > 0.95


@pytest.mark.optimized
def test_several_devices_sum_only_the_state_space_models_own_gradients():
    model = StateSpaceModel((1024, 1), 2, width=4, depth=1, state_size=4, rngs=nnx.Rngs(0))
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    graph, params, statistics = nnx.split(model, nnx.Param, ...)
    inputs = np.random.RandomState(0).randn(4, 1024, 1).astype(np.float32).cumsum(axis=1)
    inputs = jax.device_put(inputs, jax.NamedSharding(mesh, jax.P("x")))

    def gradients_and_bytes_moved(**attributes):
        def loss(params, inputs):
            model = nnx.merge(graph, params, statistics, copy=True)
            model.train(**attributes)
            return model(inputs).var()

        compiled = jax.jit(jax.grad(loss)).lower(params, inputs).compile()
        gradients = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(compiled(params, inputs))])
        return gradients, programs.parse(compiled.as_text()).collective_bytes

    ours, moved = gradients_and_bytes_moved(data_parallel_mesh=mesh)
    plain, moved_by_plain = gradients_and_bytes_moved()
    np.testing.assert_allclose(ours, plain, atol=1e-4)
    assert 0 < moved < 2 * ours.nbytes < moved_by_plain
