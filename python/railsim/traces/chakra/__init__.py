"""MLCommons Chakra execution traces: a file of protobuf messages for each rank."""
