"""A valid body for each inference route."""


def body_for(path, text="hello there", limit=2, model="sim", **fields):
    messages = [{"role": "user", "content": text}]
    own = {
        "/v1/completions": {"prompt": text, "max_tokens": limit},
        "/v1/chat/completions": {"messages": messages, "max_tokens": limit},
        "/v1/messages": {"messages": messages, "max_tokens": limit},
        "/v1/responses": {"input": text, "max_output_tokens": limit},
        "/v1/embeddings": {"input": text},
    }
    return {"model": model, **own[path], **fields}
