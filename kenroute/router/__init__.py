"""`Router`: a policy at work, with its log, audits and drift warning."""
