#!/usr/bin/env bash
# The study in docs/results.md. Run it from the repository's root; it resumes. About three hours of one CPU core.
set -euo pipefail
here=studies/headline
base=HuggingFaceTB/SmolLM2-135M-Instruct

# score ARM SEED CONTROLS SETTING...: a seed draws its own items, which all arms share.
score() {
  local arm=$1 seed=$2 controls=$3 settings=()
  for benchmark in ccbr sycophancy injection persona hierarchy; do
    settings+=("$benchmark.seed=$seed" "$benchmark.controls=$controls")
  done
  gmsa eval $here/test.yaml "${settings[@]}" "${@:4}" "out=runs/test/$arm-$seed"
}

# trained ARM SEED CONTROLS SETTING...
trained() {
  local arm=$1 seed=$2 controls=$3 drift=()
  gmsa train $here/train.yaml "seed=$seed" "${@:4}" "out=runs/$arm-$seed"
  if ((seed == 0)); then drift=('drift={}'); fi
  score "$arm" "$seed" "$controls" "models.$arm=runs/$arm-$seed" "${drift[@]}"
}

for seed in 0 1 2; do
  controls=$( ((seed == 0)) && echo true || echo false)
  score base $seed "$controls" models.base=$base
  score brain $seed false models.brain.model=$base 'models.brain.brain={}'
  score split $seed false models.split_softmax.model=$base models.split_softmax.steering.method=split_softmax
  trained lora $seed "$controls" adapter.streams=1
  trained k2 $seed false adapter.streams=2
  trained k3 $seed "$controls" adapter.streams=3
done
gmsa report --pool runs/test/{base,brain,split,lora,k2,k3}-? --out runs/headline.html --plot runs/headline.svg

trained hardened_lora 0 false adapter.streams=1 data.recipe=hardened
trained hardened_k3 0 false adapter.streams=3 data.recipe=hardened
trained no_gaps 0 false adapter.streams=3 data.gap_share=0
trained uncalibrated 0 false adapter.streams=3 calibration.tokens=0
trained sink 0 false adapter.streams=3 adapter.sink=constraint
trained blind 0 false adapter.streams=3 adapter.gate=blind
gmsa report --pool runs/test/{k3,lora,hardened_k3,hardened_lora,no_gaps,uncalibrated,sink,blind}-0 --out runs/ablations.html

gmsa eval $here/joined.yaml
gmsa eval $here/capability.yaml
