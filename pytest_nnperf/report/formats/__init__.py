"""One renderer per format. Each escapes the names in a model, so that they cannot act as markup."""
