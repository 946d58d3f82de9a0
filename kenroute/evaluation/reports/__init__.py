"""From figures to plots and pages."""
