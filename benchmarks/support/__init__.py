"""What benchmarks and tests share. Nothing here is a script, or imports one."""
