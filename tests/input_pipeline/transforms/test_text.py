"""`tokenize` follows the published rules, and gives the same tokens however a batch is made."""

import collections
import json
import pickle

import jax
import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline.support import transform_from_json, transform_to_json
from tests.helpers import ONE_DEVICE, assert_same, random_images, write_vocabulary
from tests.photos import write_photos


def numbers(text):
    """Each word is its own token."""
    return [int(word) for word in text.split()]


def source_of(captions):
    return ip.from_arrays({"image": random_images(len(captions)), "caption": captions})


def several(count=16):
    """Example n has n % 4 captions, and caption k of it is the two tokens n + 1 and k + 1."""
    return [[f"{n + 1} {k + 1}" for k in range(n % 4)] for n in range(count)]


def evaluated(source, transform, size=8):
    return jax.device_get(next(iter(ip.eval_batches(source, size, transform=transform))))


@pytest.mark.parametrize(
    ("rule", "one_word", "three_words", "four_words"),
    [
        ({}, [7, 0, 0], [7, 8, 9], [6, 7, 8]),
        ({"end": "yes", "end_token": 1}, [7, 1, 0], [7, 8, 9], [6, 7, 8]),
        ({"end": "sticky", "end_token": 1}, [7, 1, 0], [7, 8, 1], [6, 7, 1]),
        ({"end": "sticky", "end_token": 1, "pad_token": 1}, [7, 1, 1], [7, 8, 1], [6, 7, 1]),
    ],
)
def test_the_end_token_follows_big_visions_rules(rule, one_word, three_words, four_words):
    batch = evaluated(source_of(["7", "7 8 9", "6 7 8 9"]), ip.tokenize(numbers, 3, **rule))
    assert batch["tokens"][:3].tolist() == [one_word, three_words, four_words]
    assert batch["token_mask"].sum(axis=1).tolist() == [2 if rule else 1, 3, 3, 0, 0, 0, 0, 0]
    assert (batch["tokens"].dtype, batch["token_mask"].dtype) == (np.int32, bool) and "caption" not in batch


def test_an_end_token_that_the_tokenizer_adds_is_not_doubled():
    step = ip.tokenize(lambda text: np.array([*numbers(text), 1]), 4, end="sticky", end_token=1)
    assert step.encode(["7", "6 7 8 9", ""])["tokens"].tolist() == [[7, 1, 0, 0], [6, 7, 8, 1], [1, 0, 0, 0]]


def test_each_visit_draws_evenly_among_an_examples_own_captions():
    loader = ip.Loader(source_of(several()), 800, transform=ip.tokenize(numbers, 2))
    seen = collections.Counter()
    for batch in loader.as_numpy(stop=6):
        assert (batch["tokens"][:, 0] == np.where(batch["id"] % 4, batch["id"] + 1, 0)).all()
        seen.update(zip((batch["id"] % 4).tolist(), batch["tokens"][:, 1].tolist(), strict=True))
    shares = {key: count / 1200 for key, count in seen.items()}
    wanted = {(0, 0): 1} | {(count, k + 1): 1 / count for count in (1, 2, 3) for k in range(count)}
    assert shares == pytest.approx(wanted, abs=0.05)


def test_evaluation_can_see_every_caption_or_the_first():
    source = source_of([*several(4), ["", "5 2"]])
    batch = evaluated(source, ip.chain(ip.tokenize(numbers, 2, captions="all"), ip.random_flip()))
    assert batch["tokens"].shape == batch["token_mask"].shape == (8, 3, 2)
    assert batch["caption_mask"].sum(axis=1).tolist() == [0, 1, 2, 3, 1, 0, 0, 0]
    wanted = [numbers(text) for own in several(4) for text in own] + [[5, 2]]
    assert batch["tokens"][batch["caption_mask"]].tolist() == wanted
    assert evaluated(source, ip.tokenize(numbers, 2, captions="first"))["tokens"][1:4, 1].tolist() == [
        1,
        1,
        1,
    ]


def test_a_dropped_caption_is_the_empty_text_for_every_tokenizer():
    first = ip.tokenize(numbers, 3, end="yes", end_token=99, drop=0.25)
    second = ip.tokenize(numbers, 2, drop=0.25, prefix="other_")
    source = source_of([["1 1", "1 2"]] * 8)
    batch = jax.device_get(ip.Loader(source, 2000, transform=ip.chain(first, second))[0])
    is_dropped = ~batch["other_token_mask"].any(axis=1)
    assert is_dropped.mean() == pytest.approx(0.25, abs=0.03)
    assert (batch["tokens"][is_dropped] == [99, 0, 0]).all()
    assert (batch["tokens"][~is_dropped, :2] == batch["other_tokens"][~is_dropped]).all()
    kept = jax.device_get(ip.Loader(source, 2000, transform=ip.tokenize(numbers, 2))[0])["tokens"]
    assert (kept[~is_dropped] == batch["other_tokens"][~is_dropped]).all()


@pytest.mark.parametrize("options", [{"drop": 0.3}, {"captions": "first"}, {"captions": "all"}], ids=str)
def test_every_way_to_make_a_batch_gives_the_same_tokens(options, tmp_path):
    source, step = source_of(several()), ip.tokenize(numbers, 3, end="yes", end_token=50, **options)
    source.save(tmp_path / "store")
    transform = ip.chain(ip.random_flip(), step)
    loader = ip.Loader(source, 8, transform=transform)
    with loader.iterate(start=3) as resumed:
        others = [next(resumed)]
    others += [
        ip.Loader(ip.load(tmp_path / "store"), 8, transform=transform, sharding=ONE_DEVICE, num_threads=3)[3],
        ip.Loader(source, 8, transform=ip.chain(step, ip.random_flip()))[3],
        jax.jit(transform.__call__)(*loader.raw(3)),
        loader.on_device().batch(3),
        pickle.loads(pickle.dumps(loader))[3],
    ]
    for batch in others:
        assert_same(batch, loader[3])


def test_captions_stream_from_a_bucket(server):
    source = source_of(several(64))
    source.save(server.folder / "b/set")
    recipes = [
        ip.recipes.siglip({"train": each}, numbers, image_size=8, batch_size=8)
        for each in (source, ip.load("gs://b/set", cache_limit=300_000))
    ]
    assert recipes[1].train.source.remotes
    for streams in ([x.train.iterate(2, 6) for x in recipes], [x.retrieval("train") for x in recipes]):
        for pair in zip(*streams, strict=True):
            assert_same(*pair)


@pytest.mark.parametrize("place", [0, 1, 2])
def test_photos_are_decoded_and_scaled_in_one_pass_wherever_the_step_is(place, tmp_path):
    paths = write_photos(tmp_path, [f"{n}.jpg" for n in range(8)])
    source = ip.from_files(paths, fields={"caption": [str(n + 1) for n in range(8)]})
    steps = [ip.random_resized_crop(16), ip.normalize()]
    plain = ip.Loader(source, 8, transform=ip.chain(*steps), sharding=ONE_DEVICE)
    steps.insert(place, ip.tokenize(numbers, 1))
    loader = ip.Loader(source, 8, transform=ip.chain(*steps), sharding=ONE_DEVICE)
    assert not loader.runner().device.runs_jit and (loader[1]["tokens"][:, 0] == loader[1]["id"] + 1).all()
    np.testing.assert_allclose(loader[1]["image"], plain[1]["image"], atol=1e-6)


@pytest.mark.parametrize("later", [ip.normalize(), ip.map_numpy(lambda example, _: example)], ids=repr)
def test_a_numpy_function_before_the_step_changes_the_text_and_one_after_it_sees_the_tokens(later):
    def rewrite(example, _):
        return {**example, "caption": [f"{example['caption']} {example['tokens'][0] + 1}"] * 2}

    steps = ip.tokenize(numbers, 1), ip.map_numpy(rewrite), ip.random_flip()
    transform = ip.chain(*steps, ip.tokenize(numbers, 2, prefix="new_"), later)
    assert evaluated(source_of(["3", "5"]), transform)["new_tokens"][:2].tolist() == [[3, 4], [5, 6]]


def test_bytes_are_read_as_utf_8():
    step = ip.tokenize(lambda text: [ord(letter) for letter in text], 1)
    assert evaluated(source_of(np.array(["é".encode()])), step)["tokens"][0] == ord("é")
    with pytest.raises(ip.DataError, match="'caption' of example 0 cannot be tokenized"):
        evaluated(source_of(np.array([b"\xff"])), step)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ip.tokenize("gpt2"), "must be a function"),
        (lambda: ip.tokenize(numbers, 0), "length must be"),
        (lambda: ip.tokenize(numbers, end="sticky"), "needs both its id and a rule"),
        (lambda: ip.tokenize(numbers, end_token=1), "needs both its id and a rule"),
        (lambda: ip.tokenize(numbers, end="stiky", end_token=1), "Did you mean 'sticky'"),
        (lambda: ip.tokenize(numbers, drop=10), "probability"),
        (lambda: ip.tokenize(numbers, drop=0.1, captions="all"), "drops nothing"),
        (lambda: ip.tokenize(numbers, field="text"), "none named 'text'. Choose one with field=: caption"),
        (lambda: ip.tokenize(numbers, vocabulary_size=7), "ids from 7 to 7.*from 0 to 6"),
        (lambda: ip.tokenize(lambda text: {"input_ids": [1]}), "pass its method encode"),
        (lambda: ip.tokenize(str.split), "list of integers"),
        (lambda: ip.tokenize(lambda text: [0.5]), "list of integers"),
        (lambda: ip.maybe(ip.tokenize(numbers)), "cannot be inside maybe.*drop"),
        (lambda: ip.chain(ip.tokenize(numbers), ip.tokenize(numbers, 3)), "Give tokenize a prefix"),
        (
            lambda: ip.chain(ip.map_batch(lambda batch, _: {"image": batch["image"]}), ip.tokenize(numbers)),
            "must return the fields that it is given",
        ),
    ],
)
def test_misuse_is_refused_with_its_fix(make, message):
    with pytest.raises(ValueError, match=message):
        evaluated(source_of(["7"]), make())


def test_the_word_tokenizer_keeps_its_ids_and_ignores_case():
    words = ip.recipes.word_tokenizer()
    assert words("A dog, running!") == [2861, 2317, 9496, 2895, 5704]  # Trained models depend on these.
    assert words("a  DOG , Running !") == words("A dog, running!")
    assert [len(words(text)) for text in ("", "Straße café", "黒い犬", "हिन्दी भाषा")] == [0, 2, 3, 2]
    assert set(ip.recipes.word_tokenizer(4)("a b c d e f g h")) == {2, 3}


def test_siglips_tokenizer_cleans_the_text_and_survives_saving(tmp_path):
    plain = write_vocabulary(tmp_path, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    step = ip.tokenize(ip.recipes.siglip_tokenizer(tmp_path), 40)
    assert step.tokenizer(" A dog,\trunning! Don't. ") == plain.encode("a dog running dont")
    saved = json.loads(json.dumps(transform_to_json(step, None)))
    assert transform_from_json(saved, None).steps == (step,) == (pickle.loads(pickle.dumps(step)),)


def test_a_vocabulary_that_is_not_siglips_is_refused(tmp_path):
    with pytest.raises(ip.DataError, match="cannot be read as a SentencePiece model"):
        ip.recipes.siglip_tokenizer(tmp_path)("a")
    with pytest.raises(ip.DataError, match="is not a file or a folder"):
        ip.recipes.siglip_tokenizer(tmp_path / "missing")("a")
    write_vocabulary(tmp_path)
    with pytest.raises(ip.DataError, match="but SigLIP's is 1"):
        ip.recipes.siglip_tokenizer(tmp_path)("a")


def test_the_siglip_recipe_marks_copies_of_a_photo_and_evaluates_every_caption(tmp_path):
    paths = write_photos(tmp_path, ["a.jpg", "b.jpg"])
    (tmp_path / "copy.jpg").write_bytes((tmp_path / "a.jpg").read_bytes())
    source = ip.from_files([*paths, tmp_path / "copy.jpg"], fields={"caption": [["2", "3"], ["4"], ["5"]]})
    recipe = ip.recipes.siglip({"train": source, "test": source}, numbers, image_size=12, batch_size=8)
    batch, everything = (next(each.as_numpy()) for each in (recipe.eval(), recipe.retrieval()))
    assert batch["image"].shape == (8, 12, 12, 3) and batch["tokens"][0].tolist() == [2] + [1] * 63
    first, second, copy = batch["image_hash"][:3].tolist()
    assert first == copy != second
    assert everything["tokens"][everything["caption_mask"]][:, 0].tolist() == [2, 3, 4, 5]
    assert recipe.train.source.select([2])[0]["image_hash"].tolist() == first
