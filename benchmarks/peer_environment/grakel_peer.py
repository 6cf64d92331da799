"""GraKeL's classical graph kernels."""

import grakel


def compute_gram(kernel_name, parameters, graphs):
    """Return the Gram matrix of `graphs`, each [adjacency matrix, node labels], under the named kernel class."""
    return getattr(grakel, kernel_name)(**parameters).fit_transform(graphs)
