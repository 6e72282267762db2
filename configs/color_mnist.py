"""A VAE on ColorMNIST, or on your photos. --config.autoencoding=True makes it the autoencoding VAE."""

from ml_collections import ConfigDict

from configs import _defaults


def get_config(variant: str = "") -> ConfigDict:
    config = _defaults.base("vae", "mnist", variant)
    config.update(batch_size=64, num_steps=4000, log_every=250, eval_every=4000, checkpoint_every=1000)
    _defaults.add_sizing(config)
    config.autoencoding = False
    config.rho = 0.975
    config.vae = ConfigDict({"latents": 64, "width": 16, "hidden": 256})
    config.optimizer.update(learning_rate=3e-3, warmup=0.05, clip_norm=100.0)
    if _defaults.is_full(variant):
        config.update(batch_size=256, num_steps=50_000, eval_every=10_000, checkpoint_every=10_000)
        config.vae.update(width=64, hidden=512)
        config.optimizer.learning_rate = 1e-3
    return config
