"""Making predictors: small matrices that tell which neurons and heads a token needs."""
