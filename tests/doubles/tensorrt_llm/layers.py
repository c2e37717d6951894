"""Test double of the one layer that our model class makes."""


class Embedding:
    def __init__(self, num_embeddings, embedding_dim, dtype=None):
        self.shape, self.dtype = [num_embeddings, embedding_dim], dtype
