"""Trains all of a model's weights by policy gradient, with aioinfer sampling in the same process.

    python examples/train_in_process.py

The reward is the share of a reply's tokens that hold a digit. The two copies of the model take
turns on the device: aioinfer sleeps while the trainer steps, and wakes with the new weights.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM

from aioinfer import LLM, SamplingParams

PROMPT = "The answer is"


def train(name: str, steps: int, learning_rate: float, samples: int = 16) -> list[float]:
    """Return each step's mean reward."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    policy = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    optimizer = torch.optim.Adam(policy.parameters(), lr=learning_rate)
    llm = LLM(name, max_model_len=64, gpu_memory_utilization=0.3)
    decode = llm.get_tokenizer().decode
    history = []
    for step in range(steps):
        params = SamplingParams(n=samples, max_tokens=6, ignore_eos=True, seed=step)
        [rollout] = llm.generate(PROMPT, params, use_tqdm=False)
        llm.sleep(level=2)

        replies = [list(output.token_ids) for output in rollout.outputs]
        has_digit = [[any(map(str.isdigit, decode(x))) for x in reply] for reply in replies]
        rewards = torch.tensor(has_digit, device=device).float().mean(1)
        tokens = torch.tensor([rollout.prompt_token_ids + each for each in replies], device=device)
        length = len(replies[0])
        logits = policy(tokens[:, :-1], logits_to_keep=length).logits
        logprobs = logits.log_softmax(-1).gather(2, tokens[:, -length:, None]).sum((1, 2))
        (-(rewards - rewards.mean()) * logprobs).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

        llm.wake_up(tags=["weights"])
        llm.update_weights(policy.state_dict())
        llm.wake_up()
        history.append(rewards.mean().item())
        print(f"step {step}: reward {history[-1]:.2f}", flush=True)
    llm.shutdown()
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    arguments = parser.parse_args()
    train(arguments.model, arguments.steps, arguments.learning_rate)
