"""Making predictors: small matrices that tell which neurons and heads a token needs."""

RECALL = 0.9995  # the default; docs/benchmarks.md has what others cost
