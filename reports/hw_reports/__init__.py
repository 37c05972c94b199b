"""The cutover verdict, and the signed report that carries it."""
