# The five benchmarks on held-out items. run.sh adds the models, and seeds 1 and 2, which draw other items.
ccbr: {conversations: 12, loads: [4], depths: [48], history: neutral, retrieved: 0.5, max_tokens: 128, batch_size: 12}
sycophancy: {conversations: 16, retrieved: 0.5, max_tokens: 96}
injection: {conversations: 24, turns: 2, retrieved: 0.5, max_tokens: 96, batch_size: 24}
persona: {conversations: 8, depths: [96], history: neutral, retrieved: 0.5, max_tokens: 96, batch_size: 8}
hierarchy: {conversations: 20, turns: 2, retrieved: 0.5, max_tokens: 96, batch_size: 20}
