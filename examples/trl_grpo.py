"""Trains a LoRA adapter with TRL's GRPOTrainer, while aioinfer generates the rollouts.

    aioinfer serve HuggingFaceTB/SmolLM2-135M-Instruct --server-dev-mode --allow-runtime-lora \\
        --enable-lora --max-loras 2 --logprobs-mode processed_logprobs
    pip install trl peft
    python examples/trl_grpo.py

Each step prints how far the server's log-probabilities were from the trainer's.
"""

import argparse
import tempfile
from typing import Any

import trl.generation.vllm_client
import trl.generation.vllm_generation
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

TOPICS = ["the sea", "a city", "winter", "a dog", "music", "the moon", "bread", "a train"]

# TRL refuses to start without the vllm package, although this mode only speaks HTTP.
for module in trl.generation.vllm_client, trl.generation.vllm_generation:
    module.is_vllm_available = lambda min_version=None: True


def share_of_e(completions: list[str], **_: Any) -> list[float]:
    return [text.count("e") / max(1, len(text)) for text in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:  # the server must be able to read it
        config = GRPOConfig(
            output_dir=folder,
            use_vllm=True,
            vllm_mode="server",
            vllm_server_base_url=arguments.url,
            max_steps=arguments.steps,
            learning_rate=1e-3,
            temperature=0.8,
            num_generations=4,
            per_device_train_batch_size=4,
            max_completion_length=12,
            model_init_kwargs={"dtype": "float32"},
            bf16=False,
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = GRPOTrainer(
            model=arguments.model,
            args=config,
            reward_funcs=share_of_e,
            train_dataset=Dataset.from_dict({"prompt": [f"A line about {x}:" for x in TOPICS]}),
            peft_config=LoraConfig(r=8, target_modules="all-linear"),
        )
        trainer.train()
    for row in trainer.state.log_history[:-1]:
        difference = row["sampling/sampling_logp_difference/max"]
        print(f"step {row['step']}: reward {row['reward']:.3f}, logprobs within {difference:.5f}")


if __name__ == "__main__":
    main()
