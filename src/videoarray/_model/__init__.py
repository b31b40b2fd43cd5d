"""What the library talks about, as plain values."""
