"""Pure arithmetic from keyframes and selections to pieces of work."""
