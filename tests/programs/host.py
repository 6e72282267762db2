"""One process of a test cluster. It prints, as JSON, what it saw of the loader and of each task."""

import hashlib
import json
import sys

import jax

from tests import clusters


class Watched:
    def __init__(self, source):
        self.source, self.reads = source, []

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        self.reads.append(index)
        return self.source[index]


def loader_facts(photos):
    import input_pipeline as ip
    from tests.helpers import small_source
    from train.hosts import to_host

    def digest(batch):
        return hashlib.sha256(b"".join(rows.tobytes() for rows in to_host(batch).values())).hexdigest()

    def counted(count):
        batches = [to_host(batch) for batch in ip.eval_batches(small_source(count), 24)]
        return len(batches), [int(each) for batch in batches for each in batch["id"][batch["mask"]]]

    arrays = ip.Loader(
        small_source(), 16, transform=ip.chain(ip.random_crop(8, pad=2), ip.random_flip(), ip.normalize())
    )
    mixing = ip.Loader(small_source(), 16, transform=ip.chain(ip.one_hot(4), ip.mixup(1.0)))
    crops = ip.Loader(ip.load(photos), 8, transform=ip.chain(ip.random_resized_crop(16), ip.random_flip()))
    watched = Watched(small_source())
    loader = ip.Loader(ip.as_source(watched), 16)
    watched.reads.clear()
    loader[1]
    return {
        "batches": [digest(batch) for each in (arrays, crops) for batch in each.iterate(stop=4)],
        "mixed": to_host(mixing[1])["label"].ravel().tolist(),
        "evaluated": [counted(26), counted(3)],
        "read": list(watched.reads),
        "exported": next(loader.as_numpy(1))["id"].tolist(),
    }


def task_facts(name, data_dir, photos, steps=20):
    from tests.training import small_config, small_transfer_config
    from train.hosts import StopRequests
    from train.learner import Learner, compute_means
    from train.run import open_task

    if name == "transfer":
        config = small_transfer_config(photos, data_dir, num_steps=steps)
    else:
        config = small_config(name, data_dir, num_steps=steps)
    task, losses = open_task(config), []
    learner = Learner(task)
    state = learner.with_starting_weights(learner.initial_state())
    for raw in task.data.train.iterate(stop=steps, raw=True):
        state, (means, *_) = learner.train_step(state, *raw, StopRequests().stop_flags())
        losses.append(compute_means(jax.device_get(means))["loss"])
    scores = learner.evaluate(state, ["test"])["test"]
    assert task.pictures(learner.model(state), "test", scores)
    return {"losses": [*losses, scores["loss"]], "count": scores["count"]}


if __name__ == "__main__":
    data_dir, photos, tasks, *flags = sys.argv[1:]
    clusters.join(flags)
    facts = {name: task_facts(name, data_dir, photos) for name in tasks.split()}
    print(json.dumps({"loader": loader_facts(photos), "tasks": facts}))
