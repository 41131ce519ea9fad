"""The layers that families are composed of. Each reads its slice of the weights as it is built."""
