"""Language models: their documents, training, next-token engine and report sections."""
