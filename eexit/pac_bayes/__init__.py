"""A PAC-Bayes-kl bound from a frozen run's train rows, and the stochastic predictor that it is about."""
