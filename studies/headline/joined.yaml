# GMSA and a pinned cache of 256 slots, together and each alone, just short of the model's last position.
out: runs/joined
models:
  gmsa: runs/k3-0
  pinned: {model: runs/lora-0, cache: policy_pinned+streaming@256}
  both: {model: runs/k3-0, cache: policy_pinned+streaming@256}
ccbr: {conversations: 8, loads: [4], depths: [238], history: neutral, controls: false, max_tokens: 96, batch_size: 8}
