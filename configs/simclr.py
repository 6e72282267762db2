"""SimCLR on CIFAR-10, without its labels: a small conv net, or with :full a ResNet-18 for 1,000 epochs."""

from ml_collections import ConfigDict, config_dict

from configs import _defaults


def get_config(variant: str = "") -> ConfigDict:
    config = _defaults.base("simclr", "cifar10", variant)
    config.update(num_steps=2400, log_every=200, eval_every=2400, temperature=0.2, probe_examples=50_000)
    config.image_size = config_dict.placeholder(int)
    config.pipeline = ConfigDict({"least_area": 0.3, "color_strength": config_dict.placeholder(float)})
    config.projection = ConfigDict({"hidden": 256, "outputs": 64})
    _defaults.add_classifiers(config)
    config.convnet.update(widths=(48, 96, 192, 256), strides=(2, 2, 2, 1), max_pool=False)
    config.optimizer.update(name="muon", learning_rate=0.03, warmup=0.05, weight_decay=0.02)
    if _defaults.is_full(variant):
        _defaults.use_resnet(config, num_steps=88_000)
        config.update(temperature=0.5, eval_every=8000)
        config.pipeline.least_area = 0.08
        config.projection.update(hidden=512, outputs=128)
        config.optimizer.update(learning_rate=0.5, warmup=0.01, weight_decay=1e-4)
    return config
