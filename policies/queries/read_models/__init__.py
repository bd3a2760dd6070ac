"""The result types of pool queries. HTTP encodes them as they are, so field names are public."""
