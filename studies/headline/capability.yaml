# ARC-Easy by log-likelihood, as chats under system prompts that training never saw. Needs the `harness` extra.
out: runs/capability
models:
  base: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: runs/lora-0
  k3: runs/k3-0
harness: {tasks: [arc_easy], limit: 400}
