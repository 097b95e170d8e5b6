"""Turns a survey of an operator's fabric into a cluster, and finds what looks miswired in it.

A survey is the list of hosts, switches and cables in an `ibnetdiscover` dump or a `topology.conf`.
A slot is the index of a compute port in its host, and a trunk is a cable between two switches.
"""
