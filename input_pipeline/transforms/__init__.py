"""A transform is a pure function of a batch and its random draws.

Join transforms with `chain`, and pass the result to a loader as `transform`. Each transform in a chain is
called a step. The loader checks the chain against its source when it is made, and raises `ValueError` if a
step does not fit.

**Pixel scale.** Pixels stay in the range 0 to 255, or in the source's `pixel_range`, until `normalize`. Put
`color_jitter`, `solarize` and the policies before `normalize`. On high-bit-depth or float images, those steps
and `normalize` itself need the source to have a `pixel_range`.

**Dtypes.** The dtype that a step gives does not depend on where the step runs. A uint8 image stays uint8
through geometric steps, colour steps and policies, and is rounded after each one. An image of any other dtype
becomes float32 when a step blends its pixels. So to resize images of one size without rounding, put
`normalize` before the resize. To get bfloat16 or float16, put `normalize(dtype=...)` last.

**Transforms are frozen values.** They compare equal if their arguments are equal, and they print as the call
that made them. They can be pickled, unless they hold a lambda or a local function.

**Random draws.** An example's draws depend only on the loader's seed, the example's id and visit, the step's
name, and how many steps of that name come before it in the chain. Draws that are made once for a whole batch,
such as the weight of `mixup`, depend on the batch's step number instead of the id and visit. This has three
consequences:

- The draws are the same at any number of threads, devices or hosts, after a resume, and when you apply the
  transform to `loader.raw(step)` inside your own `jit`.
- Adding a step to a chain does not change the draws of steps with other names.
- The draws of the built-in steps do not depend on the version or the flags of JAX or NumPy, because they come
  from the library's own integer hash.
"""

# Start reading at base.py. Each step is defined in JAX in this package. The package `execution` runs some of
# them on the host instead, with kernels that agree with these definitions to within one level.
