"""SigLIP's loss and recalls are the published ones, and a finished run embeds images and texts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import train
from tests.helpers import write_vocabulary
from tests.training import small_config, write_all_data
from train import models
from train.run import open_task
from train.tasks import retrieval
from train.tasks.siglip import negative_pairs

pytestmark = pytest.mark.usefixtures("two_devices")


def batch_of(ids, hashes, tokens):
    ids, tokens = np.array(ids), np.array(tokens)[:, None]
    rows = {"id": ids, "mask": ids >= 0, "image_hash": np.column_stack([hashes, np.ones_like(hashes)])}
    return rows | {"tokens": tokens, "token_mask": np.ones_like(tokens, bool)}


def test_the_loss_sums_all_pairs_and_divides_by_the_rows():
    logits = np.random.RandomState(0).randn(4, 4).astype(np.float32)
    wanted = np.log1p(np.exp(-(2 * np.eye(4) - 1) * logits)).sum() / 4
    found = models.sigmoid_loss(logits, negative_pairs(batch_of(range(4), range(4), range(4))))
    assert found.mean() == pytest.approx(wanted, rel=1e-5)


def test_padding_and_repeats_are_no_negatives():
    # Beside row 0: another image, the same example, a copy of its image, its very caption, and padding.
    batch = batch_of([0, 1, 0, 2, 3, -1], [5, 6, 5, 5, 7, 0], [2, 3, 4, 5, 2, 0])
    is_negative = negative_pairs(batch)
    assert is_negative[0].tolist() == [False, True, False, False, False, False]
    assert is_negative[1].tolist() == [True, False, True, True, True, False]
    logits = jnp.zeros((6, 6)).at[:, 5].set(jnp.nan)
    loss, gradient = jax.value_and_grad(lambda x: models.sigmoid_loss(x, is_negative)[0])(logits)
    assert loss == pytest.approx(2 * np.log(2)) and gradient[0].tolist() == [-0.5, 0.5, 0, 0, 0, 0]


def test_recalls_equal_those_of_sorting(monkeypatch):
    monkeypatch.setattr(retrieval, "_SCORES_AT_ONCE", 200)
    generator = np.random.RandomState(0)
    images, owners = generator.randn(30, 4), np.arange(28).repeat(3)
    texts = images[owners] + generator.randn(84, 4)
    found = retrieval.recalls(retrieval.Embeddings(images, texts, owners))
    to_images, to_texts = np.argsort(-texts @ images.T), owners[np.argsort(-images[:28] @ texts.T)]
    for k in (1, 5, 10):
        assert found[f"text_to_image_recall_at_{k}"] == (owners == to_images[:, :k].T).any(axis=0).mean()
        assert found[f"image_to_text_recall_at_{k}"] == (range(28) == to_texts[:, :k].T).any(axis=0).mean()
    assert 0 < found["text_to_image_recall_at_1"] < found["text_to_image_recall_at_10"] < 1


@pytest.mark.parametrize("value", [1.0, np.nan])
def test_a_collapsed_model_scores_chance(value):
    vectors = np.full((50, 1), value)
    found = retrieval.recalls(retrieval.Embeddings(vectors, vectors, np.arange(50)))
    assert list(found.values()) == [0.02, 0.1, 0.2] * 2


def test_copies_of_an_image_are_one_image_with_all_their_captions():
    images, hashes = np.eye(2)[[0, 1, 0]], np.array([[9, 9], [1, 2], [9, 9]])
    caption_mask = np.array([[True, True], [True, False], [True, False]])
    merged = retrieval.merge_repeats(images, hashes, images[:, None].repeat(2, axis=1), caption_mask)
    assert (len(merged.images), len(merged.texts)) == (2, 4)
    assert set(retrieval.recalls(merged).values()) == {1}


def test_the_text_encoder_ignores_padding_and_reads_order_only_with_attention():
    tokens, mask = (
        np.array([[2, 3, 0], [2, 3, 7], [3, 2, 0], [0, 0, 0]]),
        np.array([[1, 1, 0]] * 3 + [[0] * 3]),
    )
    for depth in (0, 1):
        sizes = {"vocabulary_size": 8, "length": 3, "width": 4, "heads": 2}
        encoder = models.TextEncoder(3, depth=depth, **sizes, rngs=nnx.Rngs(0))
        first, padded, swapped, empty = jax.jit(lambda model: model(tokens, mask == 1))(encoder)
        assert np.allclose(first, padded) and np.isfinite(empty).all()
        assert np.allclose(first, swapped) == (depth == 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset": "mnist"}, "needs captions, but mnist has no text field 'caption'"),
        ({"text.field": "text"}, "Set config.text.field to one of caption"),
        ({"accumulation_steps": 2}, "compares the whole batch"),
    ],
)
def test_a_run_that_cannot_work_is_refused(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        open_task(small_config("siglip", write_all_data(tmp_path), **changes))


@pytest.mark.slow
def test_a_run_with_its_own_tokenizer_matches_texts_and_images_without_its_data(tmp_path):
    (tmp_path / "letters.py").write_text("def encode(text):\n    return list(text.encode())\n")
    text = {"text.tokenizer": f"{tmp_path}/letters.py:encode", "text.vocabulary_size": 256, "text.length": 16}
    changes = {"num_steps": 150, "image_size": 8, "jitter": 0.0, "convnet.widths": (8, 8)}
    data = write_all_data(tmp_path / "data")
    results = train.train_and_evaluate(small_config("siglip", data, **text, **changes), tmp_path / "run")
    assert results["eval"]["test"]["text_to_image_recall_at_5"] == 1  # Three of twelve have each colour.
    photos = (data / "captioned/test").rename(tmp_path / "photos")
    with pytest.raises(train.RunError, match="trust"):
        train.load(tmp_path / "run").embed_texts(["a red square"])
    run = train.load(tmp_path / "run", trust_code=True)
    texts = run.embed_texts(["a red square", "a green square", "a blue square", "a gray square"])
    images = run.predict([photos / f"{n}.jpg" for n in range(8)])
    assert (images @ texts.T).argmax(axis=1).tolist() == [0, 1, 2, 3] * 2
    np.testing.assert_allclose(np.linalg.norm(np.r_[images, texts], axis=1), 1, atol=1e-5)
    assert run.export(tmp_path / "export/").exists()


@pytest.mark.slow
def test_a_run_does_not_resume_on_edited_captions(tmp_path):
    config = small_config("siglip", write_all_data(tmp_path))
    train.train_and_evaluate(config, tmp_path / "run")
    (tmp_path / "captioned/train/0.txt").write_text("a crimson square")
    config.num_steps += 1
    with pytest.raises(train.RunError, match="the hash of the train captions was"):
        train.train_and_evaluate(config, tmp_path / "run")


@pytest.mark.slow
def test_a_vocabulary_may_move_but_not_change(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    write_vocabulary(tmp_path / "vocabulary", **ids)
    config = small_config("siglip", write_all_data(tmp_path / "data"), **{"text.tokenizer": "vocabulary"})
    train.train_and_evaluate(config, tmp_path / "run")
    monkeypatch.chdir(tmp_path / "data")
    assert train.load(tmp_path / "run").embed_texts(["a dog"]).shape == (1, config.projection.outputs)
    config.text.tokenizer, config.num_steps = str((tmp_path / "vocabulary").rename(tmp_path / "moved")), 3
    assert train.train_and_evaluate(config, tmp_path / "run")["step"] == 3
    write_vocabulary(tmp_path / "moved", "other words", **ids)
    with pytest.raises(train.RunError, match="the hash of the vocabulary was"):
        train.train_and_evaluate(config, tmp_path / "run")


@pytest.mark.slow
def test_a_run_on_hashed_words_does_not_resume_with_a_vocabulary(tmp_path):
    write_vocabulary(tmp_path / "vocabulary", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    config = small_config("siglip", write_all_data(tmp_path / "data"))
    train.train_and_evaluate(config, tmp_path / "run")
    config.text.tokenizer, config.num_steps = str(tmp_path / "vocabulary"), config.num_steps + 1
    with pytest.raises(train.RunError, match="the hash of the vocabulary was none and is now"):
        train.train_and_evaluate(config, tmp_path / "run")
