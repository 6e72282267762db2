"""The host's work on pixels is done by a small C library in `input_pipeline/native/`.

The library decodes JPEGs, warps images and label maps, applies the operations of policies, and runs
`normalize`, `mixup` and `sample_latents`. It uses only the C standard library and threads, and runs without
the GIL. It is loaded with ctypes, so one build works with every version of Python.

| File | Contents |
|---|---|
| `binding.py` | The Python interface. Other packages import only this module |
| `kernel.h` | The calling convention and scratch memory |
| `pool.c`, `system.c` | The thread pool; read-ahead and other system calls |
| `vector.h` | Portable vector operations |
| `image.h`, `jpeg.h` | Declarations that the files share |
| `warp.c`, `resize.c`, `affine.c` | Chains of warps, and label maps; resize filters; rotations and shears |
| `edits.c` | The operations of policies and colour steps |
| `normalize.c` | Scaling and mixup |
| `latents.c` | Sampling latents from their cached means and standard deviations |
| `photos.c` | Decoding one image, and warping it for each of its views |
| `jpeg_header.c`, `jpeg_index.c` | Parsing a JPEG's header; writing and reading its index |
| `jpeg_huffman.c`, `jpeg_pixels.c` | Huffman decoding; the inverse DCT and colour conversion |
| `jpeg_region.c` | The loop that drives the decoder's stages over a crop |

**The JPEG decoder.** It accepts 8-bit JPEGs with one or three channels, any sampling factors and a single
sequential scan. Restart markers are allowed only at the start of a row. Its pixels are exactly those of
libjpeg-turbo with default settings, also at 1/2, 1/4 and 1/8 size. Any other file, and any file that it finds
damaged, is passed to a library.

- It decodes only the blocks under the pixels that a resize will read. When a store is prepared, each baseline
  JPEG gets an index of marks, which are places where decoding can enter the Huffman stream. For a JPEG with
  no index, the decoder first steps through all the codes, which also validates them.
- A Huffman code cannot be located until the one before it is known. So the decoder interleaves three runs of
  blocks, whose instructions the processor can overlap.
- Each run must end at exactly the bit position and the DC values of the next mark. Otherwise the index is not
  trusted.

**TensorFlow's resize.** `input_pipeline.compat` needs the unrounded floats of `tf.image.resize`. One kernel
computes them for both filters: bilinear with two taps, and bicubic with four. It resizes each needed input
row horizontally once, blends those rows, and normalizes in the same pass. For this kernel a JPEG is decoded
at full size, but still only within the crop.

**Changing the kernels.** `python -m input_pipeline.native.build` compiles them in place, with warnings as
errors, and `clang-format -i` formats them. Both need the package's `dev` extra. Follow these rules:

- A kernel treats its arguments as untrusted. It checks every size and index before using it, and rejects any
  that is invalid.
- A kernel allocates no memory. It takes its buffers from a scratch area, of which each thread has 4 MiB. A
  kernel that needs more returns the size, and is run again with that much, within the budget that
  `INPUT_PIPELINE_DECODING_BYTES` sets.
- The bytes of a JPEG's index must never change, because a store's digest covers them.
- Add each new kernel to `tests/input_pipeline/native/exercise.c`, which the `fuzz` and `arm` checks run.
"""
