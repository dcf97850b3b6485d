import pytest
import timm
import torch
from safetensors.torch import load_file

import eexit
from eexit.data.roles import load_roles
from eexit.inputs import open_image, probe_inputs
from eexit.models import MultiExitModel, storage
from eexit.models.adapters import load_backbone
from eexit.models.flops import FlopsModel
from eexit.training.data import augment

DIGITS = eexit.DataSettings(
    "sklearn:digits", train_rows=33, design_rows=20, calibration_rows=20, test_rows=20
)


def attach(name, labels=10, **options):
    settings = eexit.ModelSettings(name, pretrained=False, **options)
    return MultiExitModel(load_backbone(settings), settings, labels, "image").eval()


def parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("layers", "channels", "counts"),
    [
        ([4, 2, 2, 2, 2, 2, 2], [160, 208, 140, 188, 236, 152, 200], (2_986_690, 3_067_960)),
        ([4, 2, 2, 2, 2, 2], [160, 104, 152, 200, 136, 184], (2_361_892, 2_431_552)),
        ([1, 2, 3, 4, 5], [88, 136, 104, 200, 208], (2_020_874, 2_078_924)),
    ],
)
def test_msdnet_has_the_reference_models_sizes(layers, channels, counts):
    models = [
        attach("msdnet", labels, head="linear", options={"layers_per_block": layers}) for labels in (10, 100)
    ]
    assert tuple(map(parameters, models)) == counts
    assert [reducer[0][0].in_channels for reducer in models[0].backbone.model.reducers] == channels


def test_resnet56_has_the_published_size_and_four_exits():
    model = attach("resnet56", head="linear")
    assert (model.depths, parameters(model)) == ((9, 18, 22, 27), 854_168)
    assert parameters(attach("resnet56", head="linear", exits=[27])) == 853_018
    first_exit = 2 * 32 * 32 * 9 * 16 * (3 + 18 * 16)
    assert FlopsModel(model).costs(torch.ones(1)).backbone[0, 0] == first_exit


@pytest.mark.parametrize(("name", "blocks"), [("resnet18", 8), ("resnet26d", 8), ("efficientnet_b0", 16)])
def test_timm_stages_equal_upstreams_pooled_output(name, blocks):
    model = attach(name, image_size=48)
    upstream = timm.create_model(name, num_classes=0).eval()
    upstream.load_state_dict(model.backbone.model.state_dict())
    batch = model.prepare(probe_inputs("image"))
    assert model.depths[-1] == blocks
    torch.testing.assert_close(model.pooled(batch)[-1], upstream(batch["pixel_values"]), atol=0, rtol=1e-4)


@pytest.mark.parametrize("name", ["resnet56", "msdnet", "resnet18", "efficientnet_b0"])
def test_a_stored_network_comes_back_the_same(name):
    model = attach(name, head="mlp", image_size=30)
    restored = storage.restore(storage.describe(model), storage.weights(model), None, None)
    batch = model.prepare(probe_inputs("image"))
    assert torch.equal(restored(batch), model(batch))


@pytest.mark.parametrize(
    ("training", "moves"),
    [
        ({"regime": "frozen"}, False),
        ({"regime": "joint", "freeze_batch_norm": True}, False),
        ({"regime": "joint", "optimizer": "sgd", "augment": "crop_flip"}, True),
    ],
)
def test_frozen_batch_norm_stays_frozen(tmp_path, training, moves):
    """33 rows leave a last batch of one, whose last maps are a single pixel."""
    model = eexit.ModelSettings("resnet56", pretrained=False, image_size=4, options={"blocks_per_stage": 2})
    settings = eexit.TrainingSettings(batch_size=16, **training)
    run = eexit.fit(
        tmp_path, DIGITS, model, settings, trainer={"max_epochs": 2, "enable_progress_bar": False}
    )
    stored = load_file(tmp_path / "weights.safetensors")
    unmoved = [stored[f"backbone.model.stem.1.{name}"].eq(1).all() for name in ("running_var", "weight")]
    assert unmoved == [not moves] * 2
    assert len(eexit.load(run.folder)(probe_inputs("image"))) == 2


def test_only_train_rows_are_augmented(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "eexit.training.data.augment", lambda images, *a: seen.extend(images) or augment(images, *a)
    )
    model = eexit.ModelSettings(
        "msdnet", pretrained=False, image_size=8, options={"layers_per_block": [1, 2]}
    )
    settings = eexit.TrainingSettings(augment="resized_crop_flip")
    eexit.fit(tmp_path, DIGITS, model, settings, trainer={"max_epochs": 1, "enable_progress_bar": False})
    train = map(open_image, load_roles(DIGITS).rows["train"].inputs)
    assert sorted(image.tobytes() for image in seen) == sorted(image.tobytes() for image in train)


def test_augmentation_follows_its_seed_alone():
    images = [open_image(image) for image in probe_inputs("image")] * 4
    before = torch.get_rng_state()
    first, again, other = (augment(images, "crop_flip", seed) for seed in (1, 1, 2))
    assert first == again != other
    assert [image.size for image in first] == [image.size for image in images]
    assert torch.equal(before, torch.get_rng_state())


def test_the_papers_recipes_divide_train_80_10_10(shared, tmp_path):
    from eexit.cli.fit import FitCLI

    configs = ["--config", "paper2/resnet56", "--config", "paper2/cifar10"]
    options = FitCLI([*configs, f"--data.path={shared}/data/cifar10", f"--out={tmp_path}"]).config_init
    assert [len(rows) for rows in load_roles(options.data).rows.values()] == [1600, 200, 200, 2000]
    assert (options.training.optimizer, options.training.augment) == ("sgd", "crop_flip")
