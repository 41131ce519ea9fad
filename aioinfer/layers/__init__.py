"""What families are composed of. A layer reads its own slice of the weights as it is made."""
