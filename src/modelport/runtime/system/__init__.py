"""The machine: its CPU and GPU, forks, and work folders."""
