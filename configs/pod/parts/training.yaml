# What every arm of the paper's grid shares, so that K=2, K=3 and LoRA differ in adapter.streams alone.
# The paper gives its data (constraint persistence only) but no settings. These are starting points, not tuned ones.
adapter: {rank: 16, alpha: 32}
data:
  recipe: persistence
  style: varied
  conversations: 500000
  rows: 256
  length: 1792
  ordinary_length: 256
  longest_gap: 26000  # The same for every model. It fits the shortest context, Qwen2.5's 32,768.
optimizer: {steps: 400, lora_rate: 2e-4, gate_rate: 2e-3, accumulation: 1, remat: layer}
logging: {checkpoint_every: 50}
