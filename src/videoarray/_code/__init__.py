"""What the user's function refers to: its hash, whether it keeps a state, and the variables that hold one."""
