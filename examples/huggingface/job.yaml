# Hugging Face's Trainer on two nodes. Needs transformers and accelerate.
name: huggingface
cluster:
  nodes: a:1,b:1
train:
  code: .
  command:
    - python
    - train.py
    - --output_dir={checkpoints}
    - [--resume_from_checkpoint, "{resume}"]  # left out on a first start
    - --max_steps=60
    - --learning_rate=1e-2
    - --eval_strategy=steps
    - --eval_steps=10
    - --save_steps=10
    - --save_total_limit=2
    - --load_best_model_at_end
    - --enable_jit_checkpoint  # saves on SIGTERM
    - --report_to=tensorboard
    - --disable_tqdm=true
    - --use_cpu
    - --ddp_backend=gloo
  device: cpu
  restarts: 2
output: runs/huggingface
