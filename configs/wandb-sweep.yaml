# wandb sweep configs/wandb-sweep.yaml, then wandb agent SWEEP_ID
program: train.py
method: random
metric:
  name: validation_mape
  goal: minimize
parameters:
  members: {value: 1}
  refit: {value: false}
  epochs: {value: 15}
  width: {values: [48, 64, 96]}
  learning_rate: {distribution: log_uniform_values, min: 0.002, max: 0.02}
