"""Training predictors: small matrices that estimate which neurons and heads a token needs."""
