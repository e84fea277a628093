# Fine-tune a model from the Hugging Face Hub on three nodes. It is downloaded once for all of them.
name: hub
cluster:
  nodes: a:1,b:1,c:1
datasets:
  model:
    source: hf://sentence-transformers/all-MiniLM-L6-v2
    include: ["*.json", vocab.txt, model.safetensors]
train:
  code: .
  command: [python, train.py, --output-dir, "{checkpoints}", [--resume, "{resume}"]]
  device: cpu
  keep_checkpoints: 1
output: runs/hub
