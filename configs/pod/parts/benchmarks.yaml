# The paper's five benchmarks at full size, on the model's own history.
mesh: {tensor: 4}  # The four chips of one v5p host hold the largest model.
ccbr: {}
sycophancy: {}
injection: {}
persona: {}
hierarchy: {}
