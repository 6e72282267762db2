"""An order decides which example appears at each position of a loader's stream.

Pass one as `order=` to `Loader` or to a recipe, or name it in a config's `order` field. The default order
draws each example once per epoch, in a new permutation each time. An epoch is always `len(source)` positions,
whatever the order.

```python
source = ip.load("cifar10")
loader = ip.Loader(source, 64, order=ip.orders.balanced("label"))
```

Row `r` of step `s` is position `s * batch_size + r`, and an order is a pure function of the position. It
follows that:

- An order is the same on any number of devices and hosts. Every order except `blocks` is also independent of
  the batch size.
- Any step costs the same as the first, and a saved position is still one step number.

An order also gives each position a visit, which by default is the epoch. An example's random draws depend on
the seed, its id and its visit, so it gets new draws each time that it appears. They also depend on the
transform's name, and on how many transforms of that name come earlier in the chain. So inserting a transform
does not change the draws of other kinds. Draws for a whole batch, such as `mixup`'s weight, depend on the
seed and the step.

Orders and draws come from the library's own integer hash, so they do not change with JAX's flags or NumPy's
version.

The default order needs no memory, because its permutation is a Feistel network that is keyed by the seed and
the epoch. The other orders are built from the same permutation, and need no memory per example unless their
descriptions say so.
"""

import typing

from input_pipeline.orders.blocks import blocks as blocks
from input_pipeline.orders.groups import balanced as balanced
from input_pipeline.orders.groups import mixture as mixture
from input_pipeline.orders.groups import staged as staged
from input_pipeline.orders.order import Order as Order
from input_pipeline.orders.weights import repeated as repeated
from input_pipeline.orders.weights import weighted as weighted

# Each line above makes a name public. Type checkers know that from the `as`.
if not typing.TYPE_CHECKING:
    __all__ = [name for name, value in globals().items() if callable(value)]
