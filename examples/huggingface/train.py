"""Train a tiny GPT-2 with Hugging Face's Trainer. It takes the usual TrainingArguments."""

import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
)


def random_texts(count: int) -> list[dict[str, torch.Tensor]]:
    return [{"input_ids": text, "labels": text} for text in torch.randint(64, (count, 16))]


(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
set_seed(args.seed)
config = GPT2Config(
    vocab_size=64, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
# Random text can only be memorised, so the evaluation loss rises and an early checkpoint is best.
trainer = Trainer(
    model=GPT2LMHeadModel(config),
    args=args,
    train_dataset=random_texts(112),
    eval_dataset=random_texts(32),
)
result = trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
trainer.save_metrics("train", result.metrics)
trainer.save_state()
