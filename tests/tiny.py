"""Tiny random checkpoints of every family, and a small text task that they can learn."""

import csv
import json
import random
import string
from pathlib import Path
from types import SimpleNamespace

import timm
import torch
import transformers
from safetensors.torch import save_file

import eexit
from eexit.data.rows import Columns
from eexit.methods.pathwise import PathwiseRule
from eexit.models import MultiExitModel
from eexit.models.adapters import load_backbone
from eexit.pipeline.certify import assess
from eexit.run.certificate import Arithmetic
from eexit.serving.engines.eager import EagerEngine
from eexit.tasks import Evidence

TEXT_FAMILIES = ("bert", "distilbert", "roberta", "gpt2")
IMAGE_FAMILIES = ("vit", "dinov2", "timm")
WIDTH, INNER, BLOCKS = 16, 24, 4
WORDS = {
    "animal": ["cat", "dog", "fox", "owl"],
    "colour": ["red", "blue", "green", "grey"],
    "fruit": ["fig", "plum", "pear", "lime"],
}
FILLER = ["the", "a", "of", "and", "was", "very"]
SIZES = {
    "hidden_size": WIDTH,
    "num_hidden_layers": BLOCKS,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
TEXT = SIZES | {"vocab_size": 80, "max_position_embeddings": 96, "intermediate_size": INNER}
CAUSAL = TEXT | {"bos_token_id": 0, "eos_token_id": 0}
GROUPED = CAUSAL | {"num_key_value_heads": 1, "head_dim": 8}
WINDOWED = GROUPED | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
RELATIVE = TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": WIDTH}
MODERN_IDS = {"pad_token_id": 0, "bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
PATCHES = SIZES | {"image_size": 16, "patch_size": 4}
TOWER = PATCHES | {"intermediate_size": INNER}
TEXT_CONFIGS = {
    "bert": TEXT,
    "distilbert": SIZES | {"vocab_size": 80, "max_position_embeddings": 96, "hidden_dim": INNER},
    "roberta": TEXT | {"type_vocab_size": 1},
    "xlm-roberta": TEXT | {"type_vocab_size": 1},
    "camembert": TEXT | {"type_vocab_size": 1},
    "electra": TEXT | {"embedding_size": 8},
    "mpnet": TEXT,
    "deberta": RELATIVE,
    "deberta-v2": RELATIVE | {"position_buckets": 8, "conv_kernel_size": 3, "norm_rel_ebd": "layer_norm"},
    "modernbert": TEXT | MODERN_IDS | {"local_attention": 16, "classifier_pooling": "mean"},
    "gpt2": CAUSAL | {"n_inner": INNER},
    "gpt_neox": CAUSAL,
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 8},
    "qwen2": WINDOWED,
    "qwen3": GROUPED | {"pad_token_id": 0},
}
IMAGE_CONFIGS = {
    "vit": TOWER,
    "dinov2": PATCHES | {"mlp_ratio": 2},
    "clip": {"vision_config": TOWER},
    "siglip": {"vision_config": TOWER},
    "resnet": {"embedding_size": 8, "hidden_sizes": [WIDTH, INNER], "depths": [2, 2]},
    "convnext": {
        "num_stages": 2,
        "hidden_sizes": [WIDTH, INNER],
        "depths": [2, 2],
        "layer_scale_init_value": 1.0,
        "initializer_range": 0.2,
    },
    "swin": {
        "image_size": 16,
        "patch_size": 2,
        "embed_dim": 8,
        "depths": [2, 2],
        "num_heads": [2, 2],
        "window_size": 2,
        "initializer_range": 0.2,
    },
}
DECODERS = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3")


def tokenizer(family):
    like_roberta = family in ("roberta", "xlm-roberta", "camembert", "mpnet")
    if not like_roberta and family not in DECODERS:
        words = [word for group in WORDS.values() for word in group]
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLER, *words]
        has_segments = family not in ("distilbert", "modernbert")
        kind = transformers.BertTokenizer if has_segments else transformers.DistilBertTokenizer
        return kind(vocab={token: number for number, token in enumerate(tokens)})
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"] if like_roberta else ["<|endoftext|>"]
    tokens = [*special, "Ġ", *string.ascii_letters, *string.digits, *".,?"]
    kind = transformers.RobertaTokenizer if like_roberta else transformers.GPT2Tokenizer
    return kind(vocab={token: number for number, token in enumerate(tokens)}, merges=[])


def save_checkpoint(family, folder):
    """Saved with a task head, as checkpoints on the hub are."""
    torch.manual_seed(0)
    if family == "timm":
        return save_timm(folder)
    config = transformers.AutoConfig.for_model(family, **(TEXT_CONFIGS | IMAGE_CONFIGS)[family])
    if family in TEXT_CONFIGS:
        tokenizer(family).save_pretrained(folder)
        model = transformers.AutoModelForSequenceClassification.from_config(config)
    else:
        image_processor(family).save_pretrained(folder)
        model = transformers.AutoModelForImageClassification.from_config(config)
    for value in model.parameters() if family == "modernbert" else ():
        if value.ndim == 2:  # Its own are so small that a wrong window would hardly show.
            value.data.normal_(std=0.3)
    model.save_pretrained(folder)
    return folder


def image_processor(family):
    square = {"height": 16, "width": 16}
    if family in ("resnet", "convnext"):
        return transformers.ConvNextImageProcessor(size={"shortest_edge": 16}, crop_pct=0.8)
    if family in ("dinov2", "clip"):
        kind = transformers.BitImageProcessor if family == "dinov2" else transformers.CLIPImageProcessor
        return kind(size={"shortest_edge": 20}, crop_size=square)
    kind = transformers.SiglipImageProcessor if family == "siglip" else transformers.ViTImageProcessor
    return kind(size=square)


def save_timm(folder):
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": WIDTH, "depth": BLOCKS, "num_heads": 2}
    model = timm.create_model("vit_tiny_patch16_224", **sizes)
    folder.mkdir(exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    published = {"input_size": [3, 16, 16], "crop_pct": 0.8, "interpolation": "bicubic", "num_classes": 1000}
    published |= {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4], "classifier": "head"}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": sizes, "pretrained_cfg": published}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def sentences(n, seed):
    """(text, label) rows of unequal length. Words of other classes make some of them hard."""
    draw, rows = random.Random(seed), {}
    while len(rows) < n:
        label, other = draw.sample(sorted(WORDS), 2)
        words = draw.choices(WORDS[label], k=draw.randint(2, 4)) + draw.choices(
            WORDS[other], k=draw.randint(0, 2)
        )
        words += draw.choices(FILLER, k=draw.randint(2, 9))
        draw.shuffle(words)
        rows[" ".join(words)] = label
    return list(rows.items())


def write_csv(path, rows, header=("text", "label")):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def write_roles(folder, sizes=(301, 61, 101, 99)):
    """One file a role, as `DataSettings` options."""
    rows, paths = iter(sentences(sum(sizes), seed=0)), {}
    for role, size in zip(("train", "design", "calibration", "test"), sizes, strict=True):
        paths[role] = str(write_csv(folder / f"{role}.csv", [next(rows) for _ in range(size)]))
    return paths


def certificate_of(settings, outputs, label_names):
    """What the pipeline certifies from these outputs. Nothing is written."""
    evidence = Evidence(
        outputs=outputs,
        label_names=label_names,
        arithmetic=Arithmetic(engine="external", precision="float32"),
    )
    return assess(Path("unused"), settings, evidence).run.certificate


def untrained(folder, kind):
    """A predictor with as many labels as the checkpoint has, and no run."""
    settings = eexit.ModelSettings(folder, exits=[1])
    model = MultiExitModel(load_backbone(settings), settings, 2, kind).eval()
    run = SimpleNamespace(
        certificate=SimpleNamespace(certified=True, kind="classifier", details={}),
        rule=PathwiseRule(schedule=(0,), threshold=1.0),
        label_names=["no", "yes"],
        columns=Columns.restored({"kind": kind, "inputs": ["input"], "label": "label"}),
        folder=folder,
        bounds_under=lambda rule: (),
    )
    return eexit.Predictor(run, EagerEngine(model))


CLASSIFIER_LABELS = ["fruit", "animal", "colour"]


def save_trained_classifier(folder):
    """A BERT that has learnt the text task. Its labels are not in alphabetical order."""
    torch.manual_seed(0)
    sizes = SIZES | {"vocab_size": 80, "max_position_embeddings": 96, "intermediate_size": INNER}
    config = transformers.BertConfig(**sizes, id2label=dict(enumerate(CLASSIFIER_LABELS)))
    model, words = transformers.BertForSequenceClassification(config).eval(), tokenizer("bert")
    texts, labels = zip(*sentences(128, seed=9), strict=True)
    batch = words(list(texts), padding=True, return_tensors="pt")
    targets = torch.tensor([CLASSIFIER_LABELS.index(label) for label in labels])
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(30):
        optimizer.zero_grad()
        model(**batch, labels=targets).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder
