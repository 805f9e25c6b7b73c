"""The first start's timing of tiles and of rival kernels, on a card without shipped tiles."""
