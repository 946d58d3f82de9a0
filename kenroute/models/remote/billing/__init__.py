"""What a call to a remote model can cost before it is sent, and what it cost afterwards."""
