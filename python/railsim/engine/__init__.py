"""Routes traffic on a fabric, plays it on the flow engine, and computes lower bounds."""
