"""The config's fields that add to a classifier's augmentation. A run of an earlier release lacks them."""

from ml_collections import ConfigDict

import input_pipeline as ip
from input_pipeline.support import unknown_name

POLICIES = ("rand_augment", "trivial_augment")


def policy(config: ConfigDict) -> ip.Transform | None:
    if config.get("policy") == "rand_augment":
        return ip.rand_augment(**config.rand_augment)
    if config.get("policy") not in (*POLICIES, "", None):
        raise unknown_name("policy", config.policy, POLICIES)
    return ip.trivial_augment() if config.get("policy") else None


def mixing(config: ConfigDict) -> ip.Transform | None:
    alphas = {ip.mixup: config.get("mixup_alpha"), ip.cutmix: config.get("cutmix_alpha")}
    steps = [kind(alpha) for kind, alpha in alphas.items() if alpha]
    return ip.one_of(*steps) if len(steps) > 1 else next(iter(steps), None)


def unused_fields(config: ConfigDict) -> dict[str, str]:
    return (
        {}
        if config.get("policy") == "rand_augment"
        else {"rand_augment": "config.policy is not rand_augment"}
    )
