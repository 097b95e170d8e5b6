"""Fits the constants of collectives, kernels and serving engines to measured times.

A residual, throughout this package, is the logarithm of a predicted figure over the measured one.
"""
