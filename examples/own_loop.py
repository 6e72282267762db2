"""Trains with a loop of your own that has epochs, exact evaluation and resuming. It needs only the library.

python examples/own_loop.py WORKDIR EPOCHS    # stop it at any time, and run it again
"""

import sys
from pathlib import Path
from typing import Any

import jax
import optax
import orbax.checkpoint as ocp
from flax import nnx

import input_pipeline as ip

workdir, epochs = Path(sys.argv[1]).resolve(), int(sys.argv[2])
augment = ip.chain(ip.random_crop(28, pad=2), ip.normalize())
loader = ip.Loader(ip.load("mnist", "train"), batch_size=128, seed=0, transform=augment)
test = ip.eval_batches(ip.load("mnist", "test"), batch_size=128, transform=ip.normalize())

rngs = nnx.Rngs(0)
layers = nnx.Linear(28 * 28, 256, rngs=rngs), nnx.relu, nnx.Linear(256, 10, rngs=rngs)
graph, params = nnx.split(nnx.Sequential(lambda images: images.reshape(len(images), -1), *layers))
optimizer = optax.adam(1e-3)
state = {"params": params, "optimizer": optimizer.init(params)}


@jax.jit
def train_step(state: dict[str, Any], batch: dict[str, jax.Array]) -> dict[str, Any]:
    def loss(params: Any) -> jax.Array:
        logits = nnx.merge(graph, params)(batch["image"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    updates, moments = optimizer.update(jax.grad(loss)(state["params"]), state["optimizer"])
    return {"params": optax.apply_updates(state["params"], updates), "optimizer": moments}


@jax.jit
def count_correct(params: Any, batch: dict[str, jax.Array]) -> jax.Array:
    predictions = nnx.merge(graph, params)(batch["image"]).argmax(axis=-1)
    return ((predictions == batch["label"]) & batch["mask"]).sum()  # The last batch is padded.


with ocp.CheckpointManager(workdir) as checkpoints, loader.iterate() as batches:
    done = checkpoints.latest_step() or 0
    if done:
        like = ocp.args.Composite(state=ocp.args.StandardRestore(state), position=ocp.args.JsonRestore())
        restored = checkpoints.restore(done, args=like)
        state = restored["state"]
        batches.set_state(restored["position"])  # This rejects another seed, batch size or data set.
    for epoch in range(done + 1, epochs + 1):
        for _ in range(loader.steps_per_epoch):
            state = jax.block_until_ready(train_step(state, next(batches)))
        correct = sum(int(count_correct(state["params"], batch)) for batch in test)
        print(f"epoch {epoch}: test accuracy {correct / len(test.source):.4f}")
        saved = {"state": ocp.args.StandardSave(state), "position": ocp.args.JsonSave(batches.get_state())}
        checkpoints.save(epoch, args=ocp.args.Composite(**saved))
