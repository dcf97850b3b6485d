"""The first pass on merged tokens, against its steps written as loops."""

import numpy as np
import pytest
import torch
from PIL import Image

from eexit import EexitError, ModelSettings
from eexit.models import MultiExitModel, storage
from eexit.models.adapters import load_backbone
from eexit.models.flops import FlopsModel, count, measure_latency
from eexit.models.token_merging import MergedTokens
from eexit.serving.engines.eager import EagerBf16, EagerEngine
from eexit.tasks.classification.first_pass import mergeable_tokens
from tests import tiny

IMAGES = list(map(Image.fromarray, np.random.default_rng(0).integers(256, size=(5, 20, 24, 3), dtype="u1")))


def attached(folder, **options):
    settings = ModelSettings(folder, **options)
    backbone = load_backbone(settings)
    n_labels = len(backbone.trained_labels) if settings.keep_head else 3
    return MultiExitModel(backbone, settings, n_labels, "image").eval().requires_grad_(False)


def harm(keys, attention, one, other):
    distance = 1 - float(torch.cosine_similarity(keys[one], keys[other], 0))
    return distance * (attention[one] * attention[other] / (attention[one] + attention[other])) ** 0.5


def by_loops(vit, image, merged):
    """The class token at the end. A merged token is given to the library's attention once for each patch."""
    values = list(vit.embeddings(image[None])[0])
    sizes = [1] * len(values)
    for block in vit.layers:
        copies = torch.stack([value for value, size in zip(values, sizes, strict=True) for _ in range(size)])
        changes, weights = block.attention(block.layernorm_before(copies[None]))
        attention = [float(part.sum()) for part in weights[0, :, 0].mean(0).split(sizes)]
        keys = block.attention.k_proj(block.layernorm_before(torch.stack(values)))
        values = list((copies + changes[0])[np.cumsum(sizes) - 1])
        ones, others = range(1, len(values), 2), range(2, len(values), 2)
        matches = [min((harm(keys, attention, one, other), one, other) for other in others) for one in ones]
        for _, one, other in sorted(matches)[: min(merged, len(others))]:
            total = sizes[one] + sizes[other]
            values[other] = (values[one] * sizes[one] + values[other] * sizes[other]) / total
            sizes[one], sizes[other] = 0, total
        kept = [place for place in (0, *ones, *others) if sizes[place]]
        values, sizes = [values[place] for place in kept], [sizes[place] for place in kept]
        values = [value + block.mlp(block.layernorm_after(value)) for value in values]
    return values[0]


@pytest.mark.parametrize("merged", [3, 7])
def test_the_pass_is_what_plain_loops_give(checkpoint, merged):
    model = attached(checkpoint("vit"), keep_head=True).with_first_pass([merged] * tiny.BLOCKS)
    own, batch = model.backbone.model, model.prepare(IMAGES)
    own.set_attn_implementation("eager")  # It gives the attention's weights.
    ends = torch.stack([by_loops(own.vit, image, merged) for image in batch["pixel_values"]])
    logits = model(batch)
    torch.testing.assert_close(logits[:, 0], own.classifier(own.vit.layernorm(ends)), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(logits[:, -1], own(**batch).logits, atol=1e-4, rtol=1e-4)
    assert (logits[:, 0] - logits[:, -1]).abs().max() > 0.01


@pytest.mark.parametrize("family", ["vit", "dinov2", "clip", "siglip", "timm"])
def test_merging_equal_tokens_changes_nothing(checkpoint, family):
    model = attached(checkpoint(family), pooling="tokens")
    backbone, protected = model.backbone, int(family != "siglip")
    assert (backbone.summary_tokens, mergeable_tokens(backbone, 2)) == (protected, 16)
    hidden = backbone.embed(model.prepare(IMAGES))
    patches = hidden.values[:, protected:]
    patches.copy_(patches[:, :2].repeat_interleave(torch.tensor([12, 4]), dim=1))
    logits = model.with_first_pass([3, 3, 2, 1]).advance(hidden, None, -1, 0)[1]
    torch.testing.assert_close(logits, model.advance(hidden, None, -1, 3)[1], atol=1e-4, rtol=1e-4)


def test_every_patch_ends_in_one_token():
    values = torch.randn(3, 12, 4, generator=torch.Generator().manual_seed(0))
    tokens = MergedTokens.of(values, 2).merged(values, torch.ones(3, 12), 5)
    tokens = tokens.merged(tokens.values, tokens.sizes, 2)
    assert tokens.values.shape == (3, 5, 4) and torch.equal(tokens.values[:, :2], values[:, :2])
    for row, place in np.ndindex(3, 5):
        members = values[row, tokens.places[row] == place]
        assert len(members) == tokens.sizes[row, place]
        torch.testing.assert_close(tokens.values[row, place], members.mean(0))


def test_blocks_that_are_more_than_their_parts_do_not_merge(checkpoint):
    backbone = attached(checkpoint("vit")).backbone
    assert not mergeable_tokens(backbone, 17)
    backbone.stages[1].register_forward_hook(lambda block, inputs, output: output.roll(1, 1))
    assert not mergeable_tokens(backbone, 2)
    assert not mergeable_tokens(attached(checkpoint("resnet")).backbone, 2)


@pytest.mark.parametrize("kind", [EagerEngine, EagerBf16])
def test_a_rows_first_logits_are_the_same_to_the_bit_in_any_batch(checkpoint, kind):
    engine = kind(attached(checkpoint("vit")).with_first_pass([4] * tiny.BLOCKS))
    alone = torch.cat([engine.logits([image]) for image in IMAGES])
    assert torch.equal(engine.logits(IMAGES)[:, 0], alone[:, 0])
    torch.testing.assert_close(engine.served_probe(), engine.probe())


def test_only_a_schedule_that_reads_the_pass_pays_for_it(checkpoint):
    plain = attached(checkpoint("vit"), head="linear")
    model, batch = plain.with_first_pass([4] * tiny.BLOCKS), plain.prepare(IMAGES[:1])

    def run(*schedule):
        hidden, logits = model.embed(batch), None
        for start, stop in zip((-1, *schedule), schedule, strict=False):
            hidden, logits = model.advance(hidden, logits, start, stop)

    costs = FlopsModel(model).costs(torch.ones(1))
    for schedule, depth in (((0,), 4), ((0, 2, 4), 8), ((2, 4), 4)):
        assert costs.spent(schedule, torch.tensor(schedule[-1:])) == count(lambda: run(*schedule))  # noqa: B023
        assert (
            costs.under(schedule).depths[schedule[-1]] == model.path_depths(schedule)[schedule[-1]] == depth
        )
    assert costs.full == FlopsModel(plain).costs(torch.ones(1)).full and costs.fractions([0]) < 0.7
    assert costs.with_second_pass().depths[-2:] == (8, 12)
    assert measure_latency(model, IMAGES[:1]).depths == costs.depths


def test_a_stored_pass_is_checked_when_it_is_restored(checkpoint):
    model = attached(checkpoint("vit"), keep_head=True).with_first_pass([7] * tiny.BLOCKS)
    description, weights = storage.describe(model), storage.weights(model)
    assert storage.restore(description, weights, None, None, n_exits=1).path_depths() == (4, 5, 6, 7, 8)
    description["probe_logits"][0][0][0] += 1
    with pytest.raises(EexitError, match="The first pass's logits differ"):
        storage.restore(description, weights, None, None)
