"""`as_pipeline` against transformers' own pipelines, on the same calls."""

import base64
import pickle
from collections.abc import Iterable

import pytest
import transformers
from transformers.pipelines.pt_utils import KeyDataset

import eexit
from eexit.inputs import probe_inputs
from tests import tiny

pytestmark = pytest.mark.xdist_group("drop_in")
TEXTS = ["the a of", "very", "was and the very a"]
PAIR = {"text": "the a", "text_pair": "of"}


def shape(result):
    """The nesting and types of a result, with a lazy one read to its end."""
    if isinstance(result, dict):
        return {name: type(value) for name, value in result.items()}
    assert isinstance(result, Iterable)
    return isinstance(result, list), [shape(each) for each in result]


def compare(task, folder, kind, forms):
    predictor, model = tiny.untrained(folder, kind), transformers.pipeline(task, folder, device="cpu")
    parts = {"tokenizer": model.tokenizer, "image_processor": model.image_processor, "device": "cpu"}
    for defaults in ({}, {"top_k": None}, {"top_k": 1}):
        theirs = transformers.pipeline(task, model.model, **parts, **defaults)
        ours = predictor.as_pipeline(**defaults)
        assert ours.task == theirs.task
        for options in ({}, {"top_k": None}, {"top_k": 1}, {"top_k": 9}, {"batch_size": 2}):
            for form in forms:
                assert shape(ours(form(), **options)) == shape(theirs(form(), **options)), (form(), options)


def test_texts_give_the_pipelines_shapes(checkpoint):
    rows = KeyDataset([{"text": text} for text in TEXTS], "text")
    forms = [lambda: TEXTS[0], lambda: TEXTS, lambda: {"text": "a"}, lambda: (x for x in TEXTS), lambda: rows]
    compare("text-classification", checkpoint("bert"), "text", forms)


def test_pairs_give_the_pipelines_shapes(checkpoint):
    forms = [lambda: PAIR, lambda: [PAIR, PAIR], lambda: [[["the a", "of"]]]]
    compare("text-classification", checkpoint("bert"), "text_pair", forms)


def test_images_give_the_pipelines_shapes(checkpoint, tmp_path):
    images, path = probe_inputs("image"), tmp_path / "one.png"
    images[0].save(path)
    encoded = base64.b64encode(path.read_bytes()).decode()
    same = [images[0], str(path), encoded, f"data:image/png;base64,{encoded}"]
    forms = [lambda: images[0], lambda: str(path), lambda: same, lambda: (x for x in images)]
    compare("image-classification", checkpoint("vit"), "image", forms)
    classify = tiny.untrained(checkpoint("vit"), "image").as_pipeline()
    assert [classify(each) for each in same] == [classify(images=images[0])] * 4
    for bad, message in [
        ("https://example.invalid/a.png", "fetches nothing"),
        ("absent.png", "cannot be read"),
    ]:
        with pytest.raises(eexit.EexitError, match=message):
            classify(bad)


def test_the_labels_and_scores_are_the_predictors(text_run):
    config = eexit.load(text_run).as_pipeline().model.config
    assert config.id2label == dict(enumerate(text_run.label_names))
    predictor = eexit.load(text_run.folder)
    classify, expected = pickle.loads(pickle.dumps(predictor.as_pipeline())), predictor(TEXTS)
    best = classify(TEXTS, truncation=True, max_length=96, function_to_apply="softmax")
    assert best == [{"label": each.label, "score": each.score} for each in expected]
    for found, first, wanted in zip(classify(TEXTS, top_k=None), best, expected, strict=True):
        assert found[0] == first and {each["label"]: each["score"] for each in found} == wanted.scores


def test_a_generator_is_read_no_further_than_its_answers(text_run):
    rows = (text for text in TEXTS)
    next(eexit.load(text_run.folder).as_pipeline()(rows))
    assert list(rows) == TEXTS[1:]


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ("a", {"max_length": 8}, "max_length is 96"),
        ("a", {"function_to_apply": "none"}, "must be softmax"),
        ("a", {"top_k": 0}, "top_k"),
        ("a", {"topk": 2}, "topk"),
        ("a", {"return_all_scores": True}, "pass top_k=None"),
        ("a", {"text_pair": "b"}, "would change the tokens"),
        (["a", PAIR], {}, "Input 1 is a tuple"),
        (None, {}, "Pass one input"),
    ],
)
def test_what_would_be_another_model_is_refused(text_run, inputs, options, message):
    with pytest.raises(eexit.EexitError, match=message):
        eexit.load(text_run.folder).as_pipeline()(inputs, **options)
