"""Writes a tiny model that reasons, answers and calls tools, always in the same words.

If its prompt holds `<no_call>`, it ends before the call.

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
tokenizer.add_tokens(
    [text for text in [*texts, "<no_call>"] if text != "🌞"]
)  # That one stays several tokens.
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
    # Attention is even over the prompt. It carries a trace of <no_call>, which makes the end beat the call.
    marker, call = tokenizer.convert_tokens_to_ids(["<no_call>", "<tool_call>"])
    attention = model.model.layers[0].self_attn
    model.model.embed_tokens.weight[marker] = one_hot[-1]
    attention.v_proj.weight[0, -1] = attention.o_proj.weight[-1, 0] = 1
    model.lm_head.weight[call] -= 1e4 * one_hot[-1]
    model.lm_head.weight[tokenizer.eos_token_id] += 5 * one_hot[script.index(call)]
model.save_pretrained(sys.argv[2])
tokenizer.save_pretrained(sys.argv[2])
