"""Learning while serving: a sample of the traffic, `tune` on a timer, a watch on quality, and the payer's report."""
