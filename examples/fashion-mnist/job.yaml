# All of Fashion-MNIST, as 70,000 PNG files in one archive on S3. See README.md beside this file.
name: fashion-mnist
cluster:
  nodes: a:2,b:1
datasets:
  images:
    source: s3://nodestage/fashion-mnist.tar.gz
train:
  model: nodestage.trainer.small:small_cnn
  device: cpu           # three ranks would otherwise need three GPUs
  image_size: 28
  epochs: 4
  batch_size: 128       # 43 + 43 + 42
  lr: 0.1
  checkpoint_every: 200
  keep_checkpoints: 3
output: s3://nodestage/runs/fashion-mnist
