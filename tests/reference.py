"""What transformers makes of the same weights."""

import torch


@torch.inference_mode()
def logprobs(model, tokens):
    """[tokens, vocabulary]: line i is the distribution of token i + 1."""
    return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logprobs(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]
