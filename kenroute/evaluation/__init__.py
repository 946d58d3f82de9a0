"""From a user's questions to a policy: record, calibrate, sweep."""
