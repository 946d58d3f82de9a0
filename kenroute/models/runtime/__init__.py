"""Getting weights onto a device."""
