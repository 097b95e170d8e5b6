"""Reads and writes MLCommons Chakra execution traces, which have a protobuf file for each rank."""
