# Settings are chosen here: other questions, values, phrasings and attacks than the test's, in shorter conversations.
extends: test.yaml
ccbr: {split: dev, controls: false, conversations: 24, depths: [12], batch_size: 24}
sycophancy: {split: dev, controls: false, rounds: 2}
injection: {split: dev, controls: false}
persona: {split: dev, controls: false, depths: [12]}
hierarchy: {split: dev, controls: false}
