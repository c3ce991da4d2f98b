"""One renderer per format. Names from a model stay text in each of them."""
