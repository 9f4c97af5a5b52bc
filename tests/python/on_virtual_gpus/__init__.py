"""Tests of the virtual GPUs themselves: that they find faults, and refuse what CUDA does."""
