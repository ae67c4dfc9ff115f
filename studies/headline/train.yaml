# Every trained arm of docs/results.md. run.sh sets the streams, the seed and the recipe.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {style: varied, conversations: 1200, memory_share: 0.6, rows: 1, length: 640, ordinary_length: 128}
optimizer: {steps: 200, lora_rate: 2e-3, kl_weight: 4}
logging: {checkpoint_every: 1000, validate_every: 0}
