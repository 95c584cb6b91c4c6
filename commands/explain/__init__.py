"""What `attnc explain` shows of a kernel."""
