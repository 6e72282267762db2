import jax
import numpy as np

from input_pipeline import hashing


def test_the_hash_is_the_same_in_numpy_and_jax():
    def hashed(words):
        return hashing.bits(hashing.fold(hashing.named_key("a"), words), words)

    words = np.random.RandomState(0).randint(0, 2**32, 1000, np.uint32)
    np.testing.assert_array_equal(jax.jit(hashed)(words), hashed(words))
