"""Writes a tiny model that reasons, answers and calls tools, always in the same words.

No model that is small enough for these tests does so reliably. Run it with an engine's Python:
`python reciting_model.py TOKENIZER FOLDER`.
"""

import sys

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

# The next token depends only on the last, so each of these becomes a token, and none is said twice.
THOUGHT = ["<think>", "\nOne", " wonders", " aloud", " briefly.\n", "</think>"]
ANSWER = ["\n\nSkies", " look", " bright", "🌞", " so", " halt", " never", " ever."]
CALL = ['\n{"name": "', "weather", '", "arguments": ', '{"city": ', '"Santa', ' Fe"', "}}\n", "</tool_call>"]
SIZE = 128

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
texts = [*THOUGHT, *ANSWER, "<tool_call>", *CALL]
tokenizer.add_tokens([text for text in texts if text != "🌞"])  # That one stays several tokens.
script = [*tokenizer.encode("".join(texts), add_special_tokens=False), tokenizer.eos_token_id]
assert len(set(script)) == len(script)

config = LlamaConfig(
    vocab_size=len(tokenizer),
    hidden_size=SIZE,
    intermediate_size=SIZE,
    num_hidden_layers=1,
    num_attention_heads=2,
    max_position_embeddings=2048,
    tie_word_embeddings=False,
    bos_token_id=tokenizer.bos_token_id,
    eos_token_id=tokenizer.eos_token_id,
)
model, one_hot = LlamaForCausalLM(config), torch.eye(SIZE)
with torch.no_grad():
    for name, weights in model.named_parameters():
        weights.fill_(1 if "norm" in name else 0)
    model.model.embed_tokens.weight[:] = one_hot[0]  # Any token outside the script begins it.
    for position, token in enumerate(script):
        model.lm_head.weight[token] = 10 * one_hot[position]
        model.model.embed_tokens.weight[token] = one_hot[position + 1]
model.save_pretrained(sys.argv[2])
tokenizer.save_pretrained(sys.argv[2])
