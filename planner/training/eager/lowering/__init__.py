"""From a recording to a program: a trace, a plan, and instructions that follow it."""
