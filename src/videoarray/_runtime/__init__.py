"""The process's resources: limits, threads, memory, forks, Ctrl-C and progress."""
