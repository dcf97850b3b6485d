"""Tiny random language models of every family, with a tokenizer of single bytes."""

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

FAMILIES = ("gpt2", "gpt_neox", "llama", "qwen3")
WIDTH, BLOCKS, CONTEXT, VOCABULARY, END = 32, 4, 128, 260, 0
OWN = {
    "gpt2": {"n_inner": 48},
    "gpt_neox": {"intermediate_size": 48},
    "llama": {"intermediate_size": 48, "num_key_value_heads": 2, "tie_word_embeddings": False},
    "qwen2": {"intermediate_size": 48, "num_key_value_heads": 2},
    "qwen3": {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 12},
    "mistral": {"intermediate_size": 48, "num_key_value_heads": 2, "sliding_window": 48},
}


def tokenizer():
    """257 tokens: the end of text, and every byte. As on the hub, the model's vocabulary is a bit larger."""
    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    return transformers.GPT2Tokenizer(vocab={token: number for number, token in enumerate(tokens)}, merges=[])


def stock_model(family, **options):
    """Biases and norms are random too, so that a mix-up among them shows."""
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": BLOCKS, "num_attention_heads": 4}
    sizes |= {"vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT, "initializer_range": 0.2}
    sizes |= {"bos_token_id": END, "eos_token_id": END}
    config = transformers.AutoConfig.for_model(family, **sizes | OWN[family] | options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for value in model.parameters():
        if value.ndim == 1:
            value.data += 0.1 * torch.randn_like(value)
    return model


def save_checkpoint(family, folder, **options):
    stock_model(family, **options).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def blocks_of(stock):
    return list(stock.base_model.h if stock.config.model_type == "gpt2" else stock.base_model.layers)
