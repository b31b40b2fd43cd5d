"""What is to be done to the frames, as plain values, and the one evaluator that streams frames through it."""
