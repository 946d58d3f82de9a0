"""The route loop, its drivers, budgets and cost accounting."""
